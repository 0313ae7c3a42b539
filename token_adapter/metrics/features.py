"""The relative L2 distance between reduced and unreduced features, each channel standardised."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.metrics.metric import Metric, Tally, joined, same

FEATURE_ERROR = "feature error"


class Features(NamedTuple):
    """One image's feature maps (1, C, h, w), finest first."""

    maps: Sequence[Tensor]
    covered: tuple[float, float] = (1.0, 1.0)  # shares of their height and width that are image

    def table(self, like: Features | None = None) -> Tensor:
        """Join the maps on the finest grid of `like`, or on their own. Returns (C, h * w)."""
        like = like or self
        size = like.maps[0].shape[2:]
        if like.covered == self.covered:
            maps = [F.interpolate(level.float(), size, mode="bilinear") for level in self.maps]
        else:  # a smaller input is padded differently
            y, x = (
                (torch.arange(size[i]) + 0.5) / size[i] * self.covered[i] / like.covered[i]
                for i in (0, 1)
            )
            points = 2 * torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2)[None] - 1
            maps = [
                F.grid_sample(level.float(), points.to(level.device), "bilinear", "border", False)
                for level in self.maps
            ]
        return torch.cat(maps, dim=1)[0].flatten(1)


def feature_error(features: Callable[[Any], Features] = same) -> Metric:
    """For a bare backbone. Channels are standardised over all the images.

    A tally has each channel's sums over the tokens, so that no features need be kept.
    """

    def as_truth(output: Any) -> tuple[Features, Tensor]:
        return features(output), features(output).table()

    def match(output: Any, truth: tuple[Features, Tensor]) -> Tally:
        unreduced, table = truth
        difference = features(output).table(unreduced) - table
        sums = [part.sum(dim=1).cpu() for part in (difference.square(), table, table.square())]
        if not sums[0].isfinite().all():
            raise FloatingPointError("the model's features are not finite")
        return *sums, torch.tensor([table.shape[1]])

    def score(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
        differences, sums, squares, tokens = (t.view(len(tallies), -1) for t in joined(tallies))
        mean = sums.sum(dim=0) / tokens.sum()
        variance = (squares.sum(dim=0) / tokens.sum() - mean**2).clamp(min=1e-12)
        centred = squares - 2 * mean * sums + tokens * mean**2
        errors = ((differences / variance).sum(dim=1) / (centred / variance).sum(dim=1)).sqrt()
        return counts.double() @ errors / counts.sum(dim=1)

    return Metric(FEATURE_ERROR, match, score, as_truth, higher_is_better=False)
