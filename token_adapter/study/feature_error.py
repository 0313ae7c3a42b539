"""The relative L2 distance between reduced and unreduced features, each channel standardised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Features(NamedTuple):
    """One image's feature maps (1, C, h, w), finest first."""

    maps: Sequence[Tensor]
    covered: tuple[float, float] = (1.0, 1.0)  # shares of their height and width that are image

    def table(self, like: Features | None = None) -> Tensor:
        """Join the maps on the finest grid of `like`, or on their own. Returns (C, h * w)."""
        like = like or self
        size = like.maps[0].shape[2:]
        if like.covered == self.covered:
            maps = [F.interpolate(one.float(), size, mode="bilinear") for one in self.maps]
        else:  # a smaller input is padded differently
            y, x = (
                (torch.arange(size[i]) + 0.5) / size[i] * self.covered[i] / like.covered[i]
                for i in (0, 1)
            )
            points = 2 * torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2)[None] - 1
            maps = [
                F.grid_sample(one.float(), points.to(one.device), "bilinear", "border", False)
                for one in self.maps
            ]
        return torch.cat(maps, dim=1)[0].flatten(1)


class Moments(NamedTuple):
    """What the error needs of a table (C, n), so that features need not be kept."""

    tokens: int
    sums: Tensor
    squares: Tensor

    @classmethod
    def of(cls, table: Tensor) -> Moments:
        return cls(table.shape[1], table.sum(dim=1).double(), table.square().sum(dim=1).double())


def mean_error(
    differences: Sequence[Moments], unreduced: Sequence[Moments], population: Sequence[Moments]
) -> float:
    """Average over images. The mean and deviation of each channel come from `population`."""
    tokens = sum(image.tokens for image in population)
    mean = torch.stack([image.sums for image in population]).sum(dim=0) / tokens
    square = torch.stack([image.squares for image in population]).sum(dim=0) / tokens
    variance = (square - mean**2).clamp(min=1e-12)
    errors = []
    for difference, image in zip(differences, unreduced, strict=True):
        centred = image.squares - 2 * mean * image.sums + image.tokens * mean**2
        errors.append(((difference.squares / variance).sum() / (centred / variance).sum()).sqrt())
    return float(torch.stack(errors).mean())
