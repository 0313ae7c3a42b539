"""What every kind of block offers to the methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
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
    def on_chosen(self, tokens: Tensor, size: Size, cells: Tensor, table: Tensor) -> Tensor: ...

    @property
    def tile(self) -> Size | None:
        """The window that the block attends in, if its attention is not global."""
        return None

    @property
    def divisible(self) -> bool:
        """Whether tokens may go through in pieces. A hook or a random draw needs them all."""
        return not (self.drop_path or self.whole)

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        if self.divisible:
            return in_pieces(self.after_attention, tokens, attended)
        return self.after_attention(tokens, attended)


def with_rows(table: Tensor, cells: Tensor, rows: Tensor) -> Tensor:
    """Put `rows` (B, M, C) into `table` (B, N, C) at `cells` (B, M)."""
    batch, count, width = map(int, table.shape)
    flat, index = table.reshape(-1, width), flat_index(cells, batch, count)
    put = flat.index_copy if torch.is_grad_enabled() else flat.index_copy_
    return put(0, index, rows.reshape(-1, width).to(table.dtype)).view(table.shape)
