"""Paired bootstrap intervals over images, and the spread of a speed-up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RESAMPLES = 256  # they estimate a standard error, to about 4%
FEWEST_IMAGES = 4


class Change(NamedTuple):
    """A score, its difference from another on the same images, and that difference's 95% interval.

    With too few images the interval is infinite.
    """

    score: float
    change: float
    low: float
    high: float

    @property
    def within_noise(self) -> bool | None:
        """None if the images are too few to tell."""
        return self.low <= 0 <= self.high if math.isfinite(self.margin) else None

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2


class Spread(NamedTuple):
    """A median, between its quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        shares = torch.tensor([0.5, 0.25, 0.75], dtype=torch.float64)
        return cls(*torch.tensor(values, dtype=torch.float64).quantile(shares).tolist())


def speed_up(reference: Sequence[float], seconds: Sequence[float]) -> Spread:
    """Compare the times that two settings took, image by image."""
    return Spread.of([before / after for before, after in zip(reference, seconds, strict=True)])


def resampling(images: int, resamples: int = RESAMPLES) -> Tensor:
    """Count how often each image is drawn, (1 + resamples, images). Row 0 is the set itself."""
    drawn = torch.randint(images, (resamples, images), generator=torch.Generator().manual_seed(0))
    counts = torch.zeros(resamples, images).scatter_add_(1, drawn, torch.ones(resamples, images))
    return torch.cat([torch.ones(1, images), counts])


def paired_change(scores: Tensor, reference: Tensor, images: int) -> Change:
    """Compare two settings' scores, one for each row of `resampling(images)`.

    The interval is centred on the change itself. Percentiles would not be: a resample lacks
    some rare classes, which shifts every mean over classes.
    """
    changes = scores - reference
    change, resampled = float(changes[0]), changes[1:][changes[1:].isfinite()]
    margin = math.inf
    if images >= FEWEST_IMAGES and len(resampled) > 1:
        margin = _student(images - 1) * math.sqrt(images / (images - 1)) * float(resampled.std())
    return Change(float(scores[0]), change, change - margin, change + margin)


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by its series in 1 / freedom. Within 1% from 3 on."""
    return 1.96 + 2.3724 / freedom + 2.8227 / freedom**2 + 2.5561 / freedom**3
