"""Groups of tokens, cut into runs that are averaged and updated while in a CPU's cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Members(NamedTuple):
    """The n tokens of m consecutive groups, listed group by group."""

    tokens: Tensor  # (n,): rows of the whole table
    group: Tensor  # (n,): each one's group, from 0 to m - 1
    starts: Tensor  # (m,): where each group begins
    shares: Tensor  # (n,): one over the size of its group

    def mean(self, table: Tensor) -> Tensor:
        """Map the whole table (N, C) to the groups' means (m, C), in one pass."""
        shares = self.shares.to(table.dtype)
        return F.embedding_bag(
            self.tokens, table, self.starts, mode="sum", per_sample_weights=shares
        )


def list_members(of_token: Tensor, most_groups: int) -> list[Members]:
    """Cut groups into runs of similar length, given each token's group (N,). None is empty."""
    group, tokens = of_token.sort(stable=True)
    sizes = torch.bincount(group)
    bounds, shares = F.pad(sizes.cumsum(dim=0), (1, 0)), sizes.reciprocal()[group]
    step = -(-len(sizes) // -(-len(sizes) // most_groups))
    runs = []
    for first in range(0, len(sizes), step):
        edges = bounds[first : first + step + 1]
        own = slice(int(edges[0]), int(edges[-1]))
        runs.append(Members(tokens[own], group[own] - first, edges[:-1] - own.start, shares[own]))
    return runs
