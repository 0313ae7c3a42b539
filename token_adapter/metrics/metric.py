"""What a metric is, and those that are a mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Tally = tuple[Tensor, ...]


def same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Metric:
    """`match(output, truth)` tallies one image. `score(tallies, counts)` gives a score for each
    row of `counts` (R, images), in which an image counts that many times.

    Without labels, the truth is `as_truth` of the unreduced model's output.
    """

    name: str
    match: Callable[[Any, Any], Tally]
    score: Callable[[Sequence[Tally], Tensor], Tensor]
    as_truth: Callable[[Any], Any] = same
    higher_is_better: bool = True
    ignores_labels: bool = False  # its truth is that even where there are labels


def mean_of(
    name: str,
    value: Callable[[Any, Any], Any],
    as_truth: Callable[[Any], Any] = same,
    higher_is_better: bool = True,
) -> Metric:
    """The mean of `value(output, truth)`, which is a number, or one for each object."""

    def match(output: Any, truth: Any) -> Tally:
        values = torch.as_tensor(value(output, truth), dtype=torch.float64).cpu()
        if not values.isfinite().all():
            raise FloatingPointError(f"{name} is not finite on one of the images")
        return torch.zeros(1), values.sum()[None], torch.tensor([values.numel()])

    return Metric(name, match, mean_ratio, as_truth, higher_is_better)


def mean_ratio(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
    """Average, over the classes that occur, a ratio of sums over images.

    A tally is classes (n,), their numerators (n,) and their denominators (n,).
    """
    _, numerators, denominators, *_ = class_sums(tallies, counts)
    return (numerators / denominators).nanmean(dim=1)


def class_sums(tallies: Sequence[Tally], counts: Tensor | None = None) -> list[Tensor]:
    """Return the classes (K,) that tallies begin with, and each further part's sums, (R, K)."""
    (classes, *parts), images = joined(tallies), image_numbers(tallies)
    present, columns = classes.long().unique(return_inverse=True)
    counts = torch.ones(1, len(tallies)) if counts is None else counts
    table = torch.zeros(len(tallies), len(present), dtype=torch.float64)
    by_image = (table.index_put((images, columns), part, accumulate=True) for part in parts)
    return [present, *(counts.double() @ sums for sums in by_image)]


def tallies_to_json(tallies: Mapping[str, Tally]) -> dict[str, list[list[float]]]:
    return {name: [part.tolist() for part in tally] for name, tally in tallies.items()}


def tallies_from_json(saved: Mapping[str, Sequence[Sequence[float]]]) -> dict[str, Tally]:
    return {
        name: tuple(torch.tensor(part, dtype=torch.float64) for part in parts)
        for name, parts in saved.items()
    }


def joined(tallies: Sequence[Tally]) -> list[Tensor]:
    return [torch.cat([values.double() for values in part]) for part in zip(*tallies, strict=True)]


def image_numbers(tallies: Sequence[Tally], part: int = 0) -> Tensor:
    """Say which image each entry of `joined(tallies)[part]` is from."""
    return torch.repeat_interleave(torch.tensor([len(tally[part]) for tally in tallies]))
