"""From one image's logits (N, K) and boxes (N, 4) to detections. All shapes are fixed."""

from __future__ import annotations

import torch
from torch import Tensor

from token_adapter.projects.maskdino.boxes import to_corners

USUAL_THRESHOLD = 0.15  # its scores are low: a clear object often gets 0.2
SAME_OBJECT_IOU = 0.5
BACKGROUND_SHARE = 0.7

# Best first: scores (n,), classes (n,), and corners (n, 4) as shares of the image, not clipped.
Detections = tuple[Tensor, Tensor, Tensor]


def best_pairs(logits: Tensor, boxes: Tensor, count: int) -> Detections:
    """Keep the best (box, class) pairs, as they are scored."""
    best, pairs = logits.flatten().topk(min(count, logits.numel()))
    classes = logits.shape[1]
    return best.sigmoid(), pairs % classes, to_corners(boxes[pairs // classes])


def distinct_objects(logits: Tensor, boxes: Tensor, count: int) -> Detections:
    """Like `best_pairs`, but a repeat of a better box, under any name, scores 0."""
    best, classes = logits.max(dim=1)
    best, patches = best.topk(min(count, len(best)))
    corners = to_corners(boxes[patches])
    low, high = corners[:, :2], corners[:, 2:]
    shared = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0).prod(dim=2)
    areas = (high - low).prod(dim=1)
    overlaps = (shared / (areas[:, None] + areas - shared)).triu(diagonal=1).amax(dim=0)
    scores = torch.where(overlaps > SAME_OBJECT_IOU, 0, best.sigmoid())
    return scores, classes[patches], corners


def patch_importance(logits: Tensor) -> Tensor:
    """Return (N,): the square of how far each patch's best logit stands above the background's.

    It is 0 throughout if nothing is found.
    """
    best = logits.amax(dim=1)
    has_objects = best.max().sigmoid() >= USUAL_THRESHOLD / 2
    return (best - best.quantile(BACKGROUND_SHARE)).clamp(min=0).square() * has_objects
