"""Hungarian matching of one image's Q queries to its n targets."""

from __future__ import annotations

from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from token_adapter.projects.maskdino.boxes import generalised_iou
from token_adapter.projects.maskdino.training.losses import Target, Weights, dice_loss, focal_terms


class Pairs(NamedTuple):
    queries: Tensor
    targets: Tensor


def matching_cost(
    logits: Tensor, boxes: Tensor, masks: Tensor, target: Target, labels: Tensor, weights: Weights
) -> Tensor:
    """Return (Q, n). `masks` (Q, P) are logits at the points where `labels` (n, P) were read."""
    positive, negative = focal_terms(logits[:, target.classes])
    distance = (boxes[:, None] - target.boxes).abs().sum(dim=2)
    box_cost = weights.bbox * distance - weights.giou * generalised_iou(
        boxes[:, None], target.boxes
    )
    entropy = (F.softplus(masks).sum(dim=1, keepdim=True) - masks @ labels.t()) / masks.shape[1]
    probability = masks.sigmoid()
    total = probability.sum(dim=1, keepdim=True) + labels.sum(dim=1)
    return (
        weights.ce * (positive - negative)
        + box_cost  # of stuff too, as in the original, even where its boxes are not trained
        + weights.mask * entropy
        + weights.dice * dice_loss(probability @ labels.t(), total)
    )


def assign(cost: Tensor) -> Pairs:
    if not cost.isfinite().all():
        raise FloatingPointError("training has diverged: the predictions are not finite")
    queries, targets = linear_sum_assignment(cost.cpu().numpy())
    return Pairs(*(torch.as_tensor(index, device=cost.device) for index in (queries, targets)))
