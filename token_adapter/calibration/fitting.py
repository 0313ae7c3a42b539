"""The regressions of a calibration, and the form in which they are kept."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.linear import Dense, linear
from token_adapter.reduction.shrunk import Scorer

# Chosen by OWL-ViT's box AP.
MOST_KINDS, CLUSTERED_SHARE, CLUSTERING_ROUNDS = 256, 0.1, 5
WHITENING_FLOOR, PENALTY = 0.3, 0.1
THRESHOLD, GAIN = 0.5, 2.0  # of a hidden unit, in deviations over all tokens
ROWS_AT_ONCE = 4096


class Regression:
    """Fits an affine map (in + 1, out), whose last row is the constant."""

    def __init__(self) -> None:
        self._sums = torch.zeros(())  # the inputs' products with themselves, and with the targets

    def add(self, inputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        """Take rows (n, in) and (n, out), each counting as its one of `weights` (n, 1)."""
        inputs = F.pad(inputs, (0, 1), value=1)
        weighted = inputs if weights is None else inputs * weights
        columns = torch.cat([inputs, targets], dim=1).t().contiguous()
        self._sums = self._sums + linear(weighted.t().contiguous(), Dense(columns)).cpu()

    def solve(self, penalty: float) -> Tensor:
        """`penalty` is a share of the inputs' mean variance. The constant has none."""
        size = len(self._sums)
        gram, products = self._sums[:, :size].double(), self._sums[:, size:].double()
        spread = (gram.diagonal() - gram[-1].square() / gram[-1, -1])[:-1].mean()
        gram.diagonal()[:-1] += penalty * spread + 1e-6 * gram[-1, -1]
        return torch.linalg.solve(gram, products).float()


def in_8_bits(name: str, affine: Tensor) -> dict[str, Tensor]:
    """Keep a square map in 8 bits. Its diagonal and constant are larger, and stay as they are."""
    diagonal, rest = affine.diagonal(), affine[:-1].clone().fill_diagonal_(0)
    steps = rest.abs().amax(dim=0).clamp(min=1e-20) / 127
    return {
        name: (rest / steps).round().to(torch.int8).contiguous(),
        f"{name}_rows": torch.stack([steps, diagonal, affine[-1]]),
    }


def expand(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Undo `in_8_bits`."""
    steps, diagonal, constant = tensors[f"{name}_rows"]
    return torch.cat([tensors[name] * steps + diagonal.diag(), constant[None]])


def compose(first: Tensor, second: Tensor) -> Tensor:
    """Return the affine map that does `first`, and then `second`."""
    product = linear(first, Dense(second[:-1].t().contiguous()))
    return torch.cat([product[:-1], product[-1:] + second[-1]])


def fit_scorer(normalised: Tensor, importance: Tensor) -> Scorer:
    """Fit to tokens (n, C), which may be in half precision, and their importance (n,).

    Important tokens are of several unlike kinds, which one linear map cannot tell from the rest. So
    a hidden layer looks for each kind. Clustering finds the kinds, and a regression weighs them.
    """
    count, width = normalised.shape
    mean = normalised.mean(dim=0, dtype=torch.float32)
    pieces = (piece.float().sub(mean).t().contiguous() for piece in normalised.split(ROWS_AT_ONCE))
    covariance = torch.stack([linear(piece, Dense(piece)) for piece in pieces]).sum(dim=0) / count
    variances, axes = torch.linalg.eigh(covariance)
    whiten = axes * (variances + WHITENING_FLOOR * variances.mean() + 1e-6).rsqrt()
    top = importance.topk(max(1, round(CLUSTERED_SHARE * count))).indices
    centres = _cluster(F.normalize((normalised[top].float() - mean) @ whiten), width // 3)
    kinds = centres @ whiten.t()
    kinds = GAIN * kinds * ((kinds @ covariance * kinds).sum(dim=1, keepdim=True) + 1e-12).rsqrt()
    kinds = kinds.half().float().nan_to_num(0, 0, 0)  # as the file keeps them
    scorer, fit = Scorer(kinds, -kinds @ mean - GAIN * THRESHOLD, mean), Regression()
    for rows, targets in zip(
        *(t.split(ROWS_AT_ONCE) for t in (normalised, importance)), strict=True
    ):
        fit.add(torch.cat([rows.float(), scorer.hidden(rows.float())], dim=1), targets[:, None])
    return scorer._replace(weights=fit.solve(PENALTY)[:-1, 0].clone())


def _cluster(directions: Tensor, count: int) -> Tensor:
    """Return up to `count` centres (K, C) of unit vectors (n, C), by spherical k-means."""
    order = torch.randperm(len(directions), generator=torch.Generator().manual_seed(0))
    centres = directions[order[: max(1, min(count, MOST_KINDS))]]
    for _ in range(CLUSTERING_ROUNDS):
        nearest = linear(directions, Dense(centres)).argmax(dim=1)
        centres = F.normalize((1e-3 * centres).index_add_(0, nearest, directions))
    return centres
