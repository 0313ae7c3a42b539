"""Moving whole tokens by index. Row-wise operations are much faster than gather and scatter."""

from __future__ import annotations

import torch
from torch import Tensor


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
