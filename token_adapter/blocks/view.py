"""What all kinds of block have in common, and what they offer to the methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import is_exporting, is_tuned_cpu
from token_adapter.ops.linear import Activation, Dense, Joined, Layer, in_pieces, linear, two_layers
from token_adapter.ops.norms import layer_norm
from token_adapter.ops.rows import flat_index
from token_adapter.ops.sizes import length
from token_adapter.ops.windows import Size
from token_adapter.reduction.shrunk import Block


@dataclass(eq=False)
class FeedForward:
    """Two linear layers around an activation, by default the exact GELU."""

    fc1: nn.Linear | Dense
    fc2: nn.Linear | Dense
    activation: Activation = "gelu"

    def __call__(self, tokens: Tensor) -> Tensor:
        return two_layers(tokens, self.fc1, self.activation, self.fc2)


@dataclass(frozen=True, kw_only=True)
class View(Block):
    """Names the parts of a pre-norm block, wherever its library keeps them."""

    norm1: Callable[[Tensor], Tensor]
    qkv: Layer
    projection: nn.Linear | Dense
    norm2: Callable[[Tensor], Tensor]
    mlp: Callable[[Tensor], Tensor]
    scale: float | None = None  # of the attention logits
    layer_scales: tuple[Tensor, Tensor] | None = None
    drop_path: float = 0.0  # 0 outside training
    whole: bool = False  # a user's code runs in its norms or its MLP

    def before_attention(self, tokens: Tensor) -> Tensor:
        """Map (B, N, C) to q, k and v, (B, N, 3 C)."""
        return linear(layer_norm(tokens, self.norm1, read_as=_precision(self.qkv)), self.qkv)

    def after_attention(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = self._add(tokens, linear(attended, self.projection), 0)
        read_as = _precision(self.mlp.fc1) if isinstance(self.mlp, FeedForward) else None
        return self._add(tokens, self.mlp(layer_norm(tokens, self.norm2, read_as=read_as)), 1)

    def _add(self, tokens: Tensor, update: Tensor, branch: int) -> Tensor:
        is_fresh = branch == 0 or isinstance(self.mlp, FeedForward)  # so it may be overwritten
        is_plain_sum = not self.drop_path and update.dtype == tokens.dtype
        if is_fresh and is_plain_sum and is_tuned_cpu(tokens):
            if self.layer_scales is None:
                return update.add_(tokens)
            return torch.addcmul(tokens, update, self.layer_scales[branch], out=update)
        if self.layer_scales is not None:
            update = update * self.layer_scales[branch]
        if self.drop_path:
            update = update * F.dropout(update.new_ones(len(update), 1, 1), self.drop_path)
        return tokens + update

    @property
    def tile(self) -> Size | None:
        """The window that the block attends in, if its attention is not global."""
        return None

    @property
    def divisible(self) -> bool:
        """Whether tokens may go through in pieces. A hook or a random draw needs them all."""
        return not (self.drop_path or self.whole)

    def attention_paid(self, tokens: Tensor, shares: Tensor) -> Tensor:
        """Return how much of the grid's queries' `shares` (B, N) reaches each token as attention.

        A windowed block reports none: it looks only nearby, where importance is alike anyway.
        """
        return torch.zeros_like(shares)

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        if self.divisible:
            return in_pieces(self.after_attention, tokens, attended)
        return self.after_attention(tokens, attended)


def _precision(layer: Layer) -> torch.dtype:
    return (layer.parts[0] if isinstance(layer, Joined) else layer).weight.dtype


def in_grid_order(qkv: Tensor, cells: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Lay the arguments of `on_chosen` out as (B, N, 3 C). The others' queries are zero."""
    batch, count, width = length(qkv.shape[0]), length(cells.shape[1]), int(qkv.shape[2])
    if is_exporting():  # the tracer does not see a write through a view
        padded = [F.pad(other.to(qkv.dtype), (width // 3, 0)) for other in others]
        rows = torch.cat([qkv, *padded], dim=1)
        return torch.zeros_like(rows).scatter(1, cells[..., None].expand_as(rows), rows)
    table = qkv.new_zeros(batch * count, width)
    parts = qkv, *others
    lengths = [length(part.shape[1]) for part in parts]
    for part, part_cells in zip(parts, cells.split(lengths, dim=1), strict=True):
        channels = table[:, width - int(part.shape[2]) :]
        channels.index_copy_(0, flat_index(part_cells, batch, count), part.flatten(0, 1).to(qkv))
    return table.view(batch, count, width)
