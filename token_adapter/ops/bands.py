"""Resizing many maps a band of rows at a time, so that the whole result need never exist."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import large_shape_cache
from token_adapter.ops.transfer import to_device

CPU_BAND_VALUES, GPU_BAND_VALUES = 2**21, 2**27


def resize_matrix(source: int, target: int) -> Tensor:
    """Return bilinear resizing along one axis, (target, source), by resizing the identity."""
    return F.interpolate(torch.eye(source)[None], target, mode="linear")[0].t()


@large_shape_cache
def unpadding_matrix(lines: int, padded: int, unpadded: int, output: int) -> Tensor:
    """Return resizing to `padded`, cropping and resizing again as one map, (output, lines)."""
    cropped = resize_matrix(lines, padded)[:unpadded]
    return F.interpolate(cropped.t()[None], output, mode="linear")[0].t().contiguous()


def row_bands(
    down: Tensor, values_per_row: int, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Cut a resize matrix into bands. Yields target rows, source rows, and the map between them."""
    budget = CPU_BAND_VALUES if device.type == "cpu" else GPU_BAND_VALUES
    step = max(16, budget // max(1, values_per_row))
    for top in range(0, len(down), step):
        band = down[top : top + step]
        used = band.any(dim=0).nonzero()[:, 0]
        source = slice(int(used[0]), int(used[-1]) + 1)
        yield slice(top, top + step), source, to_device(band[:, source], device)


def resized_bands(maps: Tensor, size: tuple[int, int]) -> Iterator[tuple[slice, Tensor]]:
    """Resize (K, h, w) bilinearly. Yields rows of the result and their values, (rows, W, K)."""
    count, height, width = maps.shape
    pixels, down = maps.permute(1, 2, 0), resize_matrix(height, size[0])
    for rows, source, matrix in row_bands(down, count * size[1], maps.device):
        band = pixels[source]
        if height != size[0]:
            band = (matrix @ band.flatten(1)).view(-1, width, count)
        if width != size[1]:
            band = F.interpolate(band.permute(2, 0, 1)[None], (len(band), size[1]), mode="bilinear")
            band = band[0].permute(1, 2, 0)
        yield rows, band
