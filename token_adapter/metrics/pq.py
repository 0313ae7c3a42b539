"""Panoptic quality, as COCO defines it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from token_adapter.metrics.metric import Tally, class_sums
from token_adapter.metrics.runs import pair_counts, relabelled


class Segments(NamedTuple):
    ids: Tensor  # (H, W); 0 is void
    classes: Mapping[int, int]  # by id
    crowds: Sequence[int] = ()  # ids

    def class_map(self) -> Tensor:
        """Return each pixel's class, (H, W). Void is -1."""
        return torch.from_numpy(relabelled(self.ids.cpu(), self.classes, -1))


def match_segments(predicted: Segments, truth: Segments) -> Tally:
    """Tally classes, IoU in %, and weights: 1 for a match, a half for a miss or an extra."""
    labels, segments, sizes = np.stack(pair_counts(truth.ids.cpu(), predicted.ids.cpu())).tolist()
    shared = dict(zip(zip(labels, segments, strict=True), sizes, strict=True))
    labelled, claimed = Counter[int](), Counter[int]()
    for (label, segment), size in shared.items():
        labelled[label] += size
        claimed[segment] += size
    missed = {i: category for i, category in truth.classes.items() if i not in truth.crowds}
    extra = {i: category for i, category in predicted.classes.items() if i in claimed}
    rows = []
    for (label, segment), size in shared.items():
        if label in missed and missed[label] == extra.get(segment):
            iou = size / (labelled[label] + claimed[segment] - size - shared.get((0, segment), 0))
            if iou > 0.5:
                rows.append((missed.pop(label), 100 * iou, 1.0))
                del extra[segment]
    rows += [(category, 0.0, 0.5) for category in missed.values()]
    crowd_of = {truth.classes[label]: label for label in truth.crowds}
    for segment, category in extra.items():
        excused = sum(shared.get((label, segment), 0) for label in {0, crowd_of.get(category, 0)})
        if excused <= claimed[segment] / 2:
            rows.append((category, 0.0, 0.5))
    return tuple(torch.tensor(rows, dtype=torch.float64).reshape(-1, 3).T)


def pq_summary(tallies: Sequence[Tally], things: Sequence[int]) -> dict[str, float]:
    """Return PQ, SQ and RQ of all classes, of `things` and of stuff, as Detectron2 names them."""
    with_matches = [(*tally, tally[2].floor()) for tally in tallies]
    classes, (iou,), (weight,), (matches,) = class_sums(with_matches)
    by_class = {"PQ": iou / weight, "SQ": iou / matches.clamp(min=1), "RQ": 100 * matches / weight}
    is_thing = torch.isin(classes, torch.tensor(things, dtype=torch.long))
    return {
        name + suffix: float(values[group].mean())
        for suffix, group in (("", is_thing | ~is_thing), ("_th", is_thing), ("_st", ~is_thing))
        for name, values in by_class.items()
    }
