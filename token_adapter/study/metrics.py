"""Scores that can be resampled: each image is matched once, and leaves a small tally."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    (classes, *parts), images = joined(tallies), image_numbers(tallies)
    present, columns = classes.unique(return_inverse=True)
    sums = []
    for part in parts:
        table = torch.zeros(len(tallies), len(present), dtype=torch.float64)
        sums.append(counts.double() @ table.index_put_((images, columns), part, accumulate=True))
    return (sums[0] / sums[1]).nanmean(dim=1)


def tally_from_lists(parts: Sequence[Sequence[float]]) -> Tally:
    return tuple(torch.tensor(part, dtype=torch.float64) for part in parts)


def joined(tallies: Sequence[Tally]) -> list[Tensor]:
    return [torch.cat([one.double() for one in part]) for part in zip(*tallies, strict=True)]


def image_numbers(tallies: Sequence[Tally], part: int = 0) -> Tensor:
    """Say which image each entry of `joined(tallies)[part]` is from."""
    return torch.repeat_interleave(torch.tensor([len(tally[part]) for tally in tallies]))


def match_classes(predicted: Tensor, truth: Tensor) -> Tally:
    """Tally the IoU of two maps of classes. Pixels whose truth is negative are ignored."""
    scored = truth.cpu() >= 0
    predicted, truth = predicted.cpu()[scored].long(), truth.cpu()[scored].long()
    size = int(max(predicted.max(), truth.max())) + 1 if len(truth) else 0
    both, first, second = (
        part.bincount(minlength=size) for part in (truth[truth == predicted], truth, predicted)
    )
    union = first + second - both
    classes = union.nonzero()[:, 0]
    return classes, 100 * both[classes], union[classes]


class Segments(NamedTuple):
    ids: Tensor  # (H, W); 0 is void
    classes: Mapping[int, int]  # by id
    crowds: Sequence[int] = ()  # ids


def match_segments(predicted: Segments, truth: Segments) -> Tally:
    """Tally panoptic quality, as COCO defines it."""
    pairs, sizes = (truth.ids.cpu().long() << 32 | predicted.ids.cpu()).unique(return_counts=True)
    shared = {
        divmod(pair, 2**32): size for pair, size in zip(pairs.tolist(), sizes.tolist(), strict=True)
    }
    labelled, found = dict[int, int](), dict[int, int]()
    for (label, segment), size in shared.items():
        labelled[label] = labelled.get(label, 0) + size
        found[segment] = found.get(segment, 0) + size
    missed = {i: kind for i, kind in truth.classes.items() if i not in truth.crowds}
    extra = {i: kind for i, kind in predicted.classes.items() if i in found}
    rows = []
    for (label, segment), size in shared.items():
        if label in missed and missed[label] == extra.get(segment):
            iou = size / (labelled[label] + found[segment] - size - shared.get((0, segment), 0))
            if iou > 0.5:
                rows.append((missed.pop(label), 100 * iou, 1.0))
                del extra[segment]
    rows += [(kind, 0.0, 0.5) for kind in missed.values()]
    crowd_of = {truth.classes[label]: label for label in truth.crowds}
    for segment, kind in extra.items():
        excused = sum(shared.get((label, segment), 0) for label in {0, crowd_of.get(kind, 0)})
        if excused <= found[segment] / 2:
            rows.append((kind, 0.0, 0.5))
    return tuple(torch.tensor(rows, dtype=torch.float64).reshape(-1, 3).T)


def mean_iou(classes: Callable[[Any], Tensor] = same) -> Metric:
    """mIoU. `classes` turns an output into a map of classes, which is also what a label is."""
    return Metric(
        "mIoU", lambda output, truth: match_classes(classes(output), truth), mean_ratio, classes
    )
