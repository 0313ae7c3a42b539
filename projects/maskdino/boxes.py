"""Box arithmetic. Boxes are (..., 4): centre x, centre y, width, height, relative to the image."""

from __future__ import annotations

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    centre, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def from_corners(corners: Tensor) -> Tensor:
    near, far = corners[..., :2], corners[..., 2:]
    return torch.cat([(near + far) / 2, far - near], dim=-1)


def inverse_sigmoid(x: Tensor) -> Tensor:
    x = x.clamp(0, 1)
    return (x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5)).log()


def enclose(logits: Tensor, style: str) -> Tensor:
    """Return the boxes (B, Q, 4) around the positive pixels of `logits` (B, H, W, Q).

    The two official styles differ in the far edge (`bitmask` includes the last pixel) and in where
    the box of an empty mask lies.
    """
    near, far = [], []
    for covered in (logits.amax(dim=1) > 0, logits.amax(dim=2) > 0):  # (B, lines, Q)
        size = covered.shape[1]
        index = torch.arange(size, device=logits.device)[:, None]
        first = torch.where(covered, index, size).amin(dim=1)
        last = torch.where(covered, index, -1).amax(dim=1)
        if style == "bitmask":
            first, last = torch.where(last < 0, 0, first), last + 1
        else:
            last = torch.where(last < 0, size, last)
        near.append(first / size)
        far.append(last / size)
    return from_corners(torch.stack(near + far, dim=-1))


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compare boxes whose shapes broadcast. Returns (...), from -1 to 1."""
    a, b = to_corners(first), to_corners(second)
    shared = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    around = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    overlap, hull = _area(shared.clamp(min=0)), _area(around)
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - overlap
    return overlap / union.clamp(min=1e-9) - (hull - union) / hull.clamp(min=1e-9)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
