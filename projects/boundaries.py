"""What is important in a segmentation: boundaries, and those of small regions most."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F


def region_importance(regions: Tensor, reach: int) -> Tensor:
    """Map boolean regions (n, h, w) to (h, w): within `reach` of a boundary, 1 / sqrt(area).

    Moving a boundary by a pixel changes a region's IoU by about that much.
    """
    if not len(regions):
        return regions.new_zeros(regions.shape[1:]).float()
    inside, side = regions.float(), 2 * reach + 1
    grown, shrunk = F.max_pool2d(inside, side, 1, reach), -F.max_pool2d(-inside, side, 1, reach)
    weights = inside.sum(dim=(1, 2), keepdim=True).clamp(min=side**2).rsqrt()
    return ((grown - shrunk) * weights).amax(dim=0)
