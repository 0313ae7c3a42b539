"""N tokens in M groups, each carried as its mean."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.rows import sum_rows, take_rows
from token_adapter.ops.sizes import length


class Groups(NamedTuple):
    of_token: Tensor  # (B, N): each token's group
    sizes: Tensor  # (B, M, 1), float32
    leads: Tensor  # (B, N): true for one token of each group

    @classmethod
    def from_leaders(cls, leaders: Tensor, count: int) -> Groups:
        """Number the `count` groups in raster order, given each token's leader (B, N)."""
        leads = leaders == torch.arange(leaders.shape[1], device=leaders.device)
        index = (leads.long().cumsum(dim=1) - 1).gather(1, leaders)
        ones = torch.ones_like(index, dtype=torch.float32)
        return cls(index, sum_rows(ones[..., None], index, count), leads)

    def cells(self) -> Tensor:
        """Return the token that leads each group, (B, M)."""
        leader_cells = torch.arange(self.leads.shape[1], device=self.leads.device) * self.leads
        return sum_rows(leader_cells[..., None], self.of_token, length(self.sizes.shape[1]))[..., 0]

    def mean(self, tokens: Tensor) -> Tensor:
        """Map (B, N, C) to (B, M, C), in float32."""
        return sum_rows(tokens.float(), self.of_token, length(self.sizes.shape[1])) / self.sizes

    def spread(self, values: Tensor) -> Tensor:
        """Map (B, M, C) to (B, N, C)."""
        return take_rows(values, self.of_token)
