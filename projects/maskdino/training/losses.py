"""The losses, and the Hungarian matching whose costs mirror them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from token_adapter.projects.maskdino.boxes import generalised_iou

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2


class Target(NamedTuple):
    """The n labelled segments of one image."""

    classes: Tensor  # (n,)
    boxes: Tensor  # (n, 4), relative to the padded image
    masks: Tensor  # (n, H, W) boolean, at the padded size
    has_box: Tensor  # (n,): whether the box is trained


class Weights(NamedTuple):
    """One factor per term, for the loss or for the matching cost."""

    ce: float = 4.0
    bbox: float = 5.0
    giou: float = 2.0
    mask: float = 5.0
    dice: float = 5.0


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the focal loss of each logit if its label is 1, and if it is 0."""
    probability = logits.sigmoid()
    positive = FOCAL_ALPHA * (1 - probability) ** FOCAL_GAMMA * F.softplus(-logits)
    return positive, (1 - FOCAL_ALPHA) * probability**FOCAL_GAMMA * F.softplus(logits)


def dice_loss(overlap: Tensor, total: Tensor) -> Tensor:
    """`overlap` sums probability x label over the points, and `total` probability + label."""
    return 1 - (2 * overlap + 1) / (total + 1)


def mask_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Map n masks at P points, (n, P), to their mean cross-entropy and dice loss, each (n,)."""
    entropy = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=1)
    probability = logits.sigmoid()
    return entropy, dice_loss((probability * labels).sum(dim=1), (probability + labels).sum(dim=1))


def sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """Read `maps` (n, C, H, W) at relative x, y `points` (n, P, 2). Returns (n, C, P)."""
    return F.grid_sample(maps.float(), 2 * points[:, None] - 1, align_corners=False)[:, :, 0]


@dataclass(frozen=True)
class PointSampling:
    count: int = 12544
    oversample: float = 3.0
    uncertain_share: float = 0.75

    def choose(self, logits: Tensor) -> Tensor:
        """Pick points (n, P, 2) in masks (n, 1, h, w), mostly where the logits are near 0."""
        uncertain = int(self.count * self.uncertain_share)
        drawn = torch.rand(len(logits), int(self.count * self.oversample), 2, device=logits.device)
        certainty = sample_points(logits.detach(), drawn)[:, 0].abs()
        index = certainty.topk(uncertain, dim=1, largest=False, sorted=False).indices
        anywhere = torch.rand(len(logits), self.count - uncertain, 2, device=logits.device)
        return torch.cat([drawn.gather(1, index[..., None].expand(-1, -1, 2)), anywhere], dim=1)


class Pairs(NamedTuple):
    queries: Tensor
    targets: Tensor


def matching_cost(
    logits: Tensor, boxes: Tensor, masks: Tensor, target: Target, labels: Tensor, weights: Weights
) -> Tensor:
    """Return (Q, n). `masks` (Q, P) are logits at the points where `labels` (n, P) were read."""
    positive, negative = focal_terms(logits[:, target.classes])
    distance = (boxes[:, None] - target.boxes).abs().sum(dim=2)
    overlap = generalised_iou(boxes[:, None], target.boxes)
    entropy = (F.softplus(masks).sum(dim=1, keepdim=True) - masks @ labels.t()) / masks.shape[1]
    probability = masks.sigmoid()
    total = probability.sum(dim=1, keepdim=True) + labels.sum(dim=1)
    return (
        weights.ce * (positive - negative)
        + weights.bbox * distance  # as in the original, even where a box is not trained
        - weights.giou * overlap
        + weights.mask * entropy
        + weights.dice * dice_loss(probability @ labels.t(), total)
    )


def assign(cost: Tensor) -> Pairs:
    if not cost.isfinite().all():
        raise FloatingPointError("training has diverged: the predictions are not finite")
    queries, targets = linear_sum_assignment(cost.cpu().numpy())
    return Pairs(*(torch.as_tensor(index, device=cost.device) for index in (queries, targets)))
