"""Tokens that go through a span as the means of their groups, and then share their change."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.ops.linear import Dense, linear
from token_adapter.ops.sizes import length
from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.neighbours import normalise
from token_adapter.reduction.paper import NORMAL, REPRESENTATIVE, UNIQUE
from token_adapter.reduction.shrunk import Block, Shrunk, Site, TokenMap

RIDGE_STEPS = 4
# These two were chosen for the least feature error of Swin-B on training photos.
RIDGE_SHARE = 0.6  # a fit between groups overstates the differences within one
SURROUNDINGS_WEIGHT = 4.5  # against a token's own group, if that says nothing about the token


@dataclass(eq=False)
class Merged(Shrunk):
    site: Site
    groups: Groups
    entered: Tensor  # (B, N, C)
    means: Tensor  # (B, M, C), of `entered`
    normalised: Tensor | None  # (B, N, C), if the grouping has made them already

    def run(self, block: Block, tokens: Tensor) -> Tensor:
        return block.on_groups(tokens, self.site.size, self.groups)

    def restore(self) -> Tensor:
        with reduction_work(), without_autocast(self.tokens):
            change = self.tokens - self.means
            if self.site.span.restore == "plain":
                return self.entered + self.groups.spread(change).to(self.entered.dtype)
            normalised = normalise(self.entered) if self.normalised is None else self.normalised
            return share_change(self.entered, normalised, self.site.size, self.groups, change)

    def spread(self, values: Tensor) -> Tensor:
        return self.groups.spread(values)

    def log_sizes(self) -> Tensor:
        return self.groups.sizes[..., 0].log()

    def token_map(self) -> TokenMap:
        groups, size = self.groups, self.site.size
        alone = groups.spread(groups.sizes)[..., 0] == 1
        kinds = torch.where(alone, UNIQUE, torch.where(groups.leads, REPRESENTATIVE, NORMAL))
        return TokenMap(groups.of_token[0].view(size), kinds[0].view(size))


def merge(tokens: Tensor, site: Site, groups: Groups, normalised: Tensor | None = None) -> Merged:
    """Shrink `tokens` (B, N, C) to the means of `groups`."""
    means = groups.mean(tokens).to(tokens.dtype)
    return Merged(means, site, groups, tokens, means, normalised)


def share_change(
    tokens: Tensor, normalised: Tensor, size: Size, groups: Groups, change: Tensor
) -> Tensor:
    """Estimate each token's change from its group's (B, M, C), and add it to `tokens` (B, N, C).

    One part is a linear map of the token's own `normalised` input, fitted on this image's groups.
    The rest is its group's, blended with that of the groups around it on the grid of `size`.
    """
    means, change = groups.mean(normalised), change.float()
    with torch.no_grad():
        # Groups that change very much are outliers, and would dominate the fit and the blend.
        norms = torch.linalg.vector_norm(change, dim=2)
        middle = norms.topk((length(norms.shape[1]) + 1) // 2, dim=1).values[:, -1:]
        weights = (middle / norms.clamp(min=1e-12)).clamp(max=1)[..., None]
        pairs = zip((means * weights).unbind(), (change * weights).unbind(), strict=True)
        maps = [Dense(RIDGE_SHARE * _fit_ridge(inputs, targets)) for inputs, targets in pairs]
        # Zero for a group of one, whose change is exact.
        missed = _lengths(normalised - groups.spread(means)) / _lengths(normalised).clamp(min=1e-2)
        blend = SURROUNDINGS_WEIGHT * missed.clamp(max=1).square()
        trust = groups.spread(weights.square())

    def explained(inputs: Tensor) -> Tensor:
        return torch.stack([linear(x, m) for x, m in zip(inputs.unbind(), maps, strict=True)])

    rest = groups.spread(change - explained(means))
    blended = torch.addcmul(rest, blend, _local_mean(rest * trust, size))
    total = 1 + blend * _local_mean(trust, size)
    return (tokens + explained(normalised) + blended / total).to(tokens.dtype)


def _lengths(tokens: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tokens, dim=2, keepdim=True)


def _local_mean(values: Tensor, size: Size) -> Tensor:
    """Average (B, N, C) over the 3 x 3 cells around each, with zeros outside the grid."""
    maps = values.unflatten(1, size).permute(0, 3, 1, 2)
    if maps.requires_grad:  # CUDA's backward pass is wrong for channels-last maps with padding
        maps = maps.contiguous()
    return F.avg_pool2d(maps, 3, stride=1, padding=1).permute(0, 2, 3, 1).flatten(1, 2)


def _fit_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the matrix (out, in) that maps `inputs` (M, in) to `targets` (M, out)."""
    count, width = map(int, inputs.shape)
    columns, wanted = Dense(inputs.t().contiguous()), targets.t().contiguous()
    penalty = inputs.square().sum() / width + 1e-3
    # Few groups make the dual system (M, M) the cheaper one, though it needs twice the steps.
    if 2 * count**2 < width**2:
        return linear(_solve(inputs, penalty, wanted, 2 * RIDGE_STEPS), columns)
    return _solve(columns.weight, penalty, linear(wanted, columns), RIDGE_STEPS)


def _solve(rows: Tensor, penalty: Tensor, wanted: Tensor, steps: int) -> Tensor:
    """Return x (out, n) with x (rows rows^T + penalty I) = `wanted`, for `rows` (n, any).

    Fixed steps of conjugate gradients need no read from the device, and export to ONNX.
    """
    gram = linear(rows, Dense(rows))
    system = Dense(gram / penalty + torch.eye(length(gram.shape[0]), device=gram.device))
    direction = residual = wanted / penalty
    solution, error = torch.zeros_like(residual), _row_products(residual, residual)
    earlier = []
    while True:
        image = linear(direction, system)
        step = error / _row_products(direction, image).clamp(min=1e-20)
        solution = torch.addcmul(solution, step, direction)
        earlier.append((residual, error.clamp(min=1e-20)))
        if len(earlier) == steps:
            return solution
        residual = torch.addcmul(residual, -step, image)
        # Residuals are orthogonal in theory. Unless kept so, they magnify rounding a thousandfold.
        for other, square in earlier:
            residual = torch.addcmul(residual, -_row_products(residual, other) / square, other)
        error = _row_products(residual, residual)
        direction = torch.addcmul(residual, error / earlier[-1][1], direction)


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)
