"""N tokens in M groups: carrying one mean per group, and handing its change back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.linear import Dense, linear
from token_adapter.reduction.rows import sum_rows, take_rows

RIDGE_STEPS = 4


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

    def mean(self, tokens: Tensor) -> Tensor:
        """Map (B, N, C) to (B, M, C), in float32."""
        return sum_rows(tokens.float(), self.of_token, int(self.sizes.shape[1])) / self.sizes

    def spread(self, values: Tensor) -> Tensor:
        """Map (B, M, C) to (B, N, C)."""
        return take_rows(values, self.of_token)


def share_change(tokens: Tensor, normalised: Tensor, groups: Groups, change: Tensor) -> Tensor:
    """Add each group's `change` (B, M, C) to its `tokens` (B, N, C).

    A token also gets its offset from its group's mean, through the linear map that best explains
    this image's changes from its groups' `normalised` inputs.
    """
    means, change = groups.mean(normalised), change.float()
    with torch.no_grad():
        # Groups that change very much are outliers, and would dominate the fit.
        norms = torch.linalg.vector_norm(change, dim=2)
        middle = norms.topk((int(norms.shape[1]) + 1) // 2, dim=1).values[:, -1:]
        weights = (middle / norms.clamp(min=1e-12)).clamp(max=1)[..., None]
        pairs = zip((means * weights).unbind(), (change * weights).unbind(), strict=True)
        maps = [_fit_ridge(inputs, targets) for inputs, targets in pairs]
    offsets = (normalised - groups.spread(means)).unbind()
    own = torch.stack([linear(x, Dense(m)) for x, m in zip(offsets, maps, strict=True)])
    return (tokens + groups.spread(change) + own).to(tokens.dtype)


def _fit_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the matrix (out, in) that maps `inputs` (M, in) to `targets` (M, out).

    Fixed steps of conjugate gradients need no read from the device, and export to ONNX.
    """
    columns = Dense(inputs.t().contiguous())
    gram = linear(columns.weight, columns)
    penalty = inputs.square().sum() / inputs.shape[1] + 1e-3
    system = Dense(gram / penalty + torch.eye(int(gram.shape[0]), device=gram.device))
    direction = residual = linear(targets.t().contiguous(), columns) / penalty
    solution, error = torch.zeros_like(residual), _row_products(residual, residual)
    for _ in range(RIDGE_STEPS):
        image = linear(direction, system)
        step = error / _row_products(direction, image).clamp(min=1e-20)
        solution, residual = solution + step * direction, residual - step * image
        previous, error = error, _row_products(residual, residual)
        direction = residual + error / previous.clamp(min=1e-20) * direction
    return solution


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)
