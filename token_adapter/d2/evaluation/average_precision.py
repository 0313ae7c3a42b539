"""COCO's average precision, matched image by image so that no mask has to be kept."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.shapes import Size, encoded

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = np.array(
    [[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]]
)  # all, small, medium, large

# One bit for each area and IoU
_BITS = 1 << np.arange(len(AREAS) * len(IOUS), dtype=np.int64).reshape(len(AREAS), len(IOUS))

Matches = dict[str, list[Any]]


def match_image(
    annotations: Sequence[Record], detections: Sequence[Record], task: str, size: Size, limit: int
) -> Matches:
    """Match one image's `bbox` or `segm` results to its labels, at most `limit` in each class.

    Per detection: `classes`, `scores`, and the bits of `hits` and of `misses`.
    Per object that is no crowd: `truths`, its class and area.
    """
    matches: Matches = {"classes": [], "scores": [], "hits": [], "misses": []}
    for category in sorted({found["category_id"] for found in detections}):
        own = [found for found in detections if found["category_id"] == category]
        own = sorted(own, key=lambda found: -found["score"])[:limit]
        truths = [truth for truth in annotations if truth["category_id"] == category]
        if task == "bbox":
            shapes, targets = ([one["bbox"] for one in some] for some in (own, truths))
            areas = [box[2] * box[3] for box in shapes]
        else:
            shapes = [found["segmentation"] for found in own]
            targets = [encoded(truth["segmentation"], *size) for truth in truths]
            areas = [rle.area(shape) for shape in shapes]
        crowds = [truth["iscrowd"] for truth in truths]
        ious = rle.iou(shapes, targets, crowds) if truths else np.zeros((len(own), 0))
        ignored = _outside([truth["area"] for truth in truths]) | np.array(crowds, bool)
        hits, matched = _greedy(ious, ignored, np.array(crowds, bool))
        misses = ~matched & ~_outside(areas).T[..., None]
        matches["classes"] += [category] * len(own)
        matches["scores"] += [found["score"] for found in own]
        matches["hits"] += (hits * _BITS).sum(axis=(1, 2)).tolist()
        matches["misses"] += (misses * _BITS).sum(axis=(1, 2)).tolist()
    matches["truths"] = [[t["category_id"], t["area"]] for t in annotations if not t["iscrowd"]]
    return matches


def _outside(areas: Any) -> NDArray[np.bool_]:
    """Map N areas to (areas, N)."""
    values = np.asarray(areas, float)
    return (values < AREAS[:, :1]) | (values > AREAS[:, 1:])


def _greedy(
    ious: NDArray[Any], ignored: NDArray[np.bool_], crowds: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Give each detection, best first, the free object that it overlaps most.

    An object that counts goes before one that is `ignored` (areas, objects). Returns where it got
    one that counts, and where it got any, both (detections, areas, IoUs).
    """
    hits, matched = np.zeros((2, len(ious), *_BITS.shape), bool)
    taken = np.zeros((*_BITS.shape, len(crowds)), bool)
    for index in np.flatnonzero((ious >= IOUS[0]).any(axis=1)):
        free = (ious[index] >= IOUS[:, None]) & (~taken | crowds)
        counted = free & ~ignored[:, None]
        hits[index], matched[index] = counted.any(axis=2), free.any(axis=2)
        choice = np.where(hits[index][..., None], counted, free) * ious[index]
        best = len(crowds) - 1 - choice[..., ::-1].argmax(axis=2)  # the last of equals
        taken[(*matched[index].nonzero(), best[matched[index]])] = True
    return hits, matched


def precisions(images: Sequence[Matches], classes: int) -> NDArray[np.float64]:
    """Return AP (areas, IoUs, classes) from 0 to 1, and NaN where there is nothing to find."""

    def joined(key: str, dtype: type) -> NDArray[Any]:
        return np.array(list(chain.from_iterable(image[key] for image in images)), dtype)

    order = np.argsort(-joined("scores", float), kind="stable")
    found, hits, misses = (joined(key, np.int64)[order] for key in ("classes", "hits", "misses"))
    truths = joined("truths", float).reshape(-1, 2)
    result = np.full((*_BITS.shape, classes), np.nan)
    for category in np.unique(truths[:, 0]).astype(int):
        counts = (~_outside(truths[truths[:, 0] == category, 1])).sum(axis=1)
        own_hits, own_misses = hits[found == category], misses[found == category]
        for (area, iou), bit in np.ndenumerate(_BITS):
            if counts[area]:
                right, wrong = (own_hits & bit > 0).cumsum(), (own_misses & bit > 0).cumsum()
                precision = np.append(right / np.maximum(right + wrong, 1), 0)
                best_later = np.maximum.accumulate(precision[::-1])[::-1]
                reached = np.searchsorted(right / counts[area], RECALLS)
                result[area, iou, category] = best_later[reached].mean()
    return result


def summary(values: NDArray[np.float64]) -> dict[str, float]:
    """Reduce `precisions` to COCO's six figures, from 0 to 100."""
    parts = values[0], values[0, 0], values[0, 5], *values[1:]
    return dict(zip(("AP", "AP50", "AP75", "APs", "APm", "APl"), map(percent, parts), strict=True))


def percent(values: NDArray[np.float64]) -> float:
    defined = values[~np.isnan(values)]
    return float(100 * defined.mean()) if defined.size else float("nan")
