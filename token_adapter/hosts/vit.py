"""The one implementation of a plain ViT's block, and of a reduced span of them.

Tokens are (B, P + h * w, C): P prefix tokens, which are never reduced, and then the grid.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.hosts.block import BlockView
from token_adapter.ops.backend import reduction_work
from token_adapter.ops.global_attention import global_attention
from token_adapter.ops.linear import in_pieces
from token_adapter.ops.windows import Size
from token_adapter.reduction.methods import group_tokens
from token_adapter.reduction.paper import eject, inject
from token_adapter.settings import Span


@dataclass(frozen=True, kw_only=True)
class VitView(BlockView):
    heads: int


class Reduced(NamedTuple):
    """What the reduced blocks made of a grid, with the ways back to its N positions."""

    prefix: Tensor  # (B, P, C)
    tokens: Tensor  # (B, M, C)
    log_sizes: Tensor | None  # (B, M), for methods that weigh groups by their size
    restore: Callable[[Tensor], Tensor]  # from the blocks' output (B, M, C) to (B, N, C)
    spread: Callable[[Tensor], Tensor]  # from any values (B, M, D) to (B, N, D)


def run_block(tokens: Tensor, block: VitView, log_sizes: Tensor | None = None) -> Tensor:
    """Map (B, T, C) to the same shape. A token of size n is attended to like n equal tokens."""
    attended = global_attention(block.before_attention(tokens), block.heads, log_sizes, block.scale)
    if block.drop_path:  # one draw must cover the whole image
        return block.after_attention(tokens, attended)
    return in_pieces(block.after_attention, tokens, attended)


def run_span(tokens: Tensor, size: Size, blocks: Sequence[VitView], span: Span) -> Tensor:
    """Shrink the grid of `size`, run `blocks` on what remains, and restore it."""
    reduced = run_reduced(tokens, size, blocks, span)
    return torch.cat([reduced.prefix, reduced.restore(reduced.tokens)], dim=1)


def run_reduced(tokens: Tensor, size: Size, blocks: Sequence[VitView], span: Span) -> Reduced:
    prefixed = int(tokens.shape[1]) - size[0] * size[1]
    reduced = _reduce(tokens[:, :prefixed], tokens[:, prefixed:], size, span)
    tokens, log_sizes = torch.cat([reduced.prefix, reduced.tokens], dim=1), reduced.log_sizes
    if log_sizes is not None:
        log_sizes = F.pad(log_sizes, (prefixed, 0))
    for block in blocks:
        tokens = run_block(tokens, block, log_sizes)
    return reduced._replace(prefix=tokens[:, :prefixed], tokens=tokens[:, prefixed:])


def _reduce(prefix: Tensor, grid: Tensor, size: Size, span: Span) -> Reduced:
    if span.method != "paper":
        grouped = group_tokens(grid, size, span)
        log_sizes = grouped.groups.sizes[..., 0].log()
        return Reduced(prefix, grouped.means, log_sizes, grouped.restore, grouped.groups.spread)

    with reduction_work():
        injection = inject(grid.unflatten(1, size), span.r, span.rp)

    def restore(outputs: Tensor) -> Tensor:
        with reduction_work():
            kept = outputs.unflatten(1, injection.tokens.shape[1:3])
            return eject(kept, injection, span.eject_threshold).flatten(1, 2)

    return Reduced(prefix, injection.tokens.flatten(1, 2), None, restore, restore)
