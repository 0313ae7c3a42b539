"""Segmenter in a ready ONNX file, with the windows of `sliding.py`.

Enlarging the windows' logits, averaging them and resizing them to the photo is, along each axis,
one linear map. So only the logits of the patches are kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.d2.modeling.ready import Ready
from token_adapter.d2.modeling.tracing import for_each, in_bands, resize, sides_of
from token_adapter.ops.bands import resize_matrix
from token_adapter.ops.sizes import share_of
from token_adapter.projects.segmenter.sliding import LONGEST_STRIP


class ReadySegmenter(Ready):
    outputs = ("labels",)

    def predict(self, image: Tensor, size: Any, threshold: Tensor) -> list[Tensor]:
        model = self.model
        scale = self.prepare.scale
        window, stride = share_of(model.window, scale), share_of(model.stride, scale)
        sides = sides_of(image.shape[1:])
        longest = (sides.max().double() / sides.min() * window).long()
        longest = longest.minimum(sides.max().clamp(min=LONGEST_STRIP * window))
        enlarged = torch.where(
            torch.stack([sides[0] < sides[1], sides[0] >= sides[1]]), window, longest
        )
        sides = torch.where(sides.min() < window, enlarged, sides)
        image = resize(image, (sides[0], sides[1]), "plain")

        rows, columns = (_window_lines(sides[axis], window, stride) for axis in (0, 1))
        windows = image[:, rows][..., columns].permute(1, 3, 0, 2, 4).reshape(-1, 3, window, window)
        (logits,) = for_each(
            lambda crop: [model.network().patch_logits(crop[None])[0]], windows, free=False
        )
        logits = (
            logits.unflatten(0, (rows.shape[0], -1)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        )
        down, across = (
            _to_photo(lines, sides[axis], size[axis], model.encoder.patch)
            for axis, lines in enumerate((rows, columns))
        )
        (labels,) = in_bands(_labels, down, logits, across.t())
        return [labels.flatten(0, 1)[: size[0]].int()]


def _window_lines(side: Any, window: int, stride: int) -> Tensor:
    """Return the lines (windows, window) that each window covers. The last ends with the image."""
    starts = torch.arange((side - window + stride - 1) // stride + 1) * stride
    return starts.minimum(side - window)[:, None] + torch.arange(window)


def _to_photo(lines: Tensor, side: Any, photo: Any, patch: int) -> Tensor:
    """Return the map (photo's lines, windows * patches) along one axis."""
    window = int(lines.shape[1])
    patches = -(-window // patch)
    covers = (torch.arange(side)[:, None, None] == lines).float()  # (side, windows, window)
    enlarged = covers @ resize_matrix(patches, patches * patch)[:window]
    averaged = enlarged.flatten(1) / covers.sum(dim=(1, 2))[:, None]
    return F.interpolate(averaged.t()[None], photo, mode="linear")[0].t()


def _labels(down: Tensor, logits: Tensor, across: Tensor) -> list[Tensor]:
    return [(down @ logits @ across).argmax(dim=0)]
