"""What in MaskDINO's output is important: its instances, and the small ones most."""

from __future__ import annotations

from torch import Tensor

from token_adapter.projects.maskdino.masks import Masks

LOWEST_SCORE = 0.1


def instance_importance(logits: Tensor, masks: Masks) -> Tensor:
    """Give each place (h, w) the largest score / sqrt(area) among the masks that cover it."""
    scores = logits.sigmoid().amax(dim=1)
    scores = scores * (scores >= LOWEST_SCORE)
    covered = masks.logits(slice(None)) > 0  # (Q, h, w)
    areas = covered.sum(dim=(1, 2)).clamp(min=1)
    return (covered * (scores / areas.sqrt())[:, None, None]).amax(dim=0)
