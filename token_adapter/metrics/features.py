"""The relative L2 distance between reduced and unreduced features, each channel standardised."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.metrics.metric import Metric, Tally, same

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


class Moments(NamedTuple):
    """What the error needs of a table (C, n), so that features need not be kept."""

    tokens: int
    sums: Tensor
    squares: Tensor

    @classmethod
    def of(cls, table: Tensor) -> Moments:
        sums = (values.sum(dim=1).cpu().double() for values in (table, table.square()))
        return cls(table.shape[1], *sums)


def feature_error(
    features: Callable[[Any], Features] = same, population: Sequence[Moments] = ()
) -> Metric:
    """For a bare backbone. Channels are standardised over `population`, or over the images."""

    def as_truth(output: Any) -> tuple[Features, Tensor, Moments]:
        table = features(output).table()
        return features(output), table, Moments.of(table)

    def match(output: Any, truth: tuple[Features, Tensor, Moments]) -> Tally:
        like, table, (tokens, sums, squares) = truth
        difference = Moments.of(features(output).table(like) - table).squares
        if not difference.isfinite().all():
            raise FloatingPointError("the model's features are not finite")
        return difference, torch.tensor([tokens]), sums, squares

    def score(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
        unreduced = [Moments(int(tokens), sums, squares) for _, tokens, sums, squares in tallies]
        errors = _errors([tally[0] for tally in tallies], unreduced, population or unreduced)
        return counts.double() @ errors / counts.sum(dim=1)

    return Metric(FEATURE_ERROR, match, score, as_truth, higher_is_better=False)


def _errors(
    differences: Sequence[Tensor], unreduced: Sequence[Moments], population: Sequence[Moments]
) -> Tensor:
    tokens = sum(image.tokens for image in population)
    mean = torch.stack([image.sums for image in population]).sum(dim=0) / tokens
    square = torch.stack([image.squares for image in population]).sum(dim=0) / tokens
    variance = (square - mean**2).clamp(min=1e-12)
    errors = []
    for difference, image in zip(differences, unreduced, strict=True):
        centred = image.squares - 2 * mean * image.sums + image.tokens * mean**2
        errors.append(((difference / variance).sum() / (centred / variance).sum()).sqrt())
    return torch.stack(errors)
