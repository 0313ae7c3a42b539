"""Predicting a token's importance from its layer-normalised values.

Important tokens are of several unlike kinds, which one linear map cannot tell from the rest. So a
hidden layer looks for each kind. Clustering finds the kinds, and a ridge regression weighs them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.linear import Dense, linear
from token_adapter.reduction.fitting import Regression

# Chosen by OWL-ViT's box AP.
MOST_KINDS, CLUSTERED_SHARE, CLUSTERING_ROUNDS = 256, 0.1, 5
WHITENING_FLOOR, PENALTY = 0.3, 0.1
THRESHOLD, GAIN = 0.5, 2.0  # of a hidden unit, in deviations over all tokens
ROWS_AT_ONCE = 4096


class Scorer(NamedTuple):
    kinds: Tensor  # (K, C)
    offsets: Tensor  # (K,)
    weights: Tensor  # (C + K,)

    def hidden(self, normalised: Tensor) -> Tensor:
        return linear(normalised, Dense(self.kinds, self.offsets), "relu")


def score(scorer: Scorer, normalised: Tensor) -> Tensor:
    """Map (B, n, C) to (B, n)."""
    width = int(normalised.shape[2])
    return normalised @ scorer.weights[:width] + scorer.hidden(normalised) @ scorer.weights[width:]


def fit_scorer(normalised: Tensor, importance: Tensor) -> Scorer:
    """Fit to tokens (n, C), which may be in half precision, and their importance (n,)."""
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
    for rows, wanted in zip(
        *(t.split(ROWS_AT_ONCE) for t in (normalised, importance)), strict=True
    ):
        fit.add(torch.cat([rows.float(), scorer.hidden(rows.float())], dim=1), wanted[:, None])
    return scorer._replace(weights=fit.solve(PENALTY)[:-1, 0].clone())


def _cluster(directions: Tensor, count: int) -> Tensor:
    """Return up to `count` centres (K, C) of unit vectors (n, C), by spherical k-means."""
    order = torch.randperm(len(directions), generator=torch.Generator().manual_seed(0))
    centres = directions[order[: max(1, min(count, MOST_KINDS))]]
    for _ in range(CLUSTERING_ROUNDS):
        nearest = linear(directions, Dense(centres)).argmax(dim=1)
        centres = F.normalize((1e-3 * centres).index_add_(0, nearest, directions))
    return centres
