"""Moving whole tokens by index. Row-wise operations are much faster than gather and scatter."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


def flat_index(index: Tensor, batch: int, rows: int) -> Tensor:
    """Map an index (n,) or (B, n) into each image's `rows` to one (B * n,) into all images'."""
    if batch == 1:
        return index.flatten()
    return (index + rows * torch.arange(batch, device=index.device)[:, None]).flatten()


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """Pick from (B, N, C) by an index (n,) or (B, n). Returns (B, n, C)."""
    batch, rows, channels = table.shape
    picked = table.reshape(-1, channels).index_select(0, flat_index(index, batch, rows))
    return picked.view(batch, -1, channels)


def sum_rows(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """Add each of `values` (B, n, C) to the row that `index` (B, n) names. Returns (B, rows, C)."""
    total = values.new_zeros(values.shape[0], rows, values.shape[2])
    return total.scatter_add_(1, index[..., None].expand_as(values), values)


class Members(NamedTuple):
    """The n tokens of m consecutive groups, listed group by group."""

    tokens: Tensor  # (n,): rows of the whole table
    group: Tensor  # (n,): each token's group, from 0 to m - 1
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
        run = slice(int(edges[0]), int(edges[-1]))
        runs.append(Members(tokens[run], group[run] - first, edges[:-1] - run.start, shares[run]))
    return runs
