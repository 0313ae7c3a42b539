"""What every kind of block offers to the methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from token_adapter.hosts.block import BlockView
from token_adapter.ops.linear import in_pieces
from token_adapter.ops.rows import flat_index
from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups


@dataclass(frozen=True, kw_only=True)
class View(BlockView, ABC):
    """Each layout's subclass is a `reduction.shrunk.Block`."""

    whole: bool = False  # a user's code runs in its norms or its MLP

    @abstractmethod
    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor: ...

    @abstractmethod
    def on_groups(self, tokens: Tensor, size: Size, groups: Groups) -> Tensor: ...

    @abstractmethod
    def on_chosen(
        self, tokens: Tensor, size: Size, cells: Tensor, others: Sequence[Tensor]
    ) -> Tensor: ...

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


def in_grid_order(qkv: Tensor, cells: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Lay the arguments of `on_chosen` out as (B, N, 3 C). The others' queries are zero."""
    batch, count, width = int(qkv.shape[0]), int(cells.shape[1]), int(qkv.shape[2])
    table = qkv.new_zeros(batch * count, width)
    parts = qkv, *others
    for part, own in zip(parts, cells.split([int(p.shape[1]) for p in parts], dim=1), strict=True):
        channels = table[:, width - int(part.shape[2]) :]
        channels.index_copy_(0, flat_index(own, batch, count), part.flatten(0, 1).to(qkv.dtype))
    return table.view(batch, count, width)
