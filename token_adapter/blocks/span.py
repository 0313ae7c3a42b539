"""Taking a span's tokens through its blocks, with any method and on any layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.blocks.view import View
from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.ops.windows import Size
from token_adapter.reduction.methods import METHODS
from token_adapter.reduction.shrunk import Shrunk, Site


class SpanState(NamedTuple):
    """A span's tokens after `done` of its blocks."""

    prefix: Tensor  # (B, P, C)
    shrunk: Shrunk
    done: int = 0

    @classmethod
    def inject(cls, tokens: Tensor, site: Site) -> SpanState:
        """Start a span on `tokens` (B, P + N, C)."""
        prefix_length = int(tokens.shape[1] - site.size[0] * site.size[1])
        with reduction_work(), without_autocast(tokens):
            shrunk = METHODS[site.span.method](tokens[:, prefix_length:], site)
        return cls(tokens[:, :prefix_length], shrunk)

    def through(self, block: View) -> SpanState:
        shrunk, prefix_length = self.shrunk.before(self.done), int(self.prefix.shape[1])
        tokens = shrunk.run(block, self._prefixed(shrunk.tokens))
        shrunk = replace(shrunk, tokens=tokens[:, prefix_length:])
        return SpanState(tokens[:, :prefix_length], shrunk, self.done + 1)

    def eject(self) -> Tensor:
        """Return all the tokens, (B, P + N, C)."""
        return self._prefixed(self.shrunk.restore())

    def _prefixed(self, grid: Tensor) -> Tensor:
        return torch.cat([self.prefix, grid], dim=1) if self.prefix.shape[1] else grid


def first_tile(blocks: Iterable[View]) -> Size | None:
    for block in blocks:
        if block.tile is not None:
            return block.tile
    return None
