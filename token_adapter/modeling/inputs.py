"""Turning a photo into one of Detectron2's inputs, as each model's evaluation protocol says."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor


class InputMaker:
    """Resizes as Detectron2's test loader does. A model with another protocol subclasses it."""

    def __init__(self, cfg: CfgNode) -> None:
        self.limits = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.reads_bgr = cfg.INPUT.FORMAT == "BGR"

    def __call__(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        """`photo` is RGB, (H, W, 3)."""
        return {"image": self.resized(photo), "height": photo.shape[0], "width": photo.shape[1]}

    def of_record(self, photo: NDArray[np.uint8], record: dict[str, Any]) -> dict[str, Any]:
        """Like a call, for a dataset's photo. A model that is prompted with labels adds them."""
        return self(photo)

    def resized(self, photo: NDArray[np.uint8], factor: float = 1.0) -> Tensor:
        """Return (3, h, w), within `factor` times the limits. A short side of 0 keeps the size."""
        short, long = (int(limit * factor) for limit in self.limits)
        pixels = self.fitted(photo, short, long) if short else photo
        pixels = pixels[..., ::-1] if self.reads_bgr else pixels
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def fitted(self, photo: NDArray[np.uint8], short: int, long: int) -> NDArray[Any]:
        size = _detectron2_size(photo.shape[1], photo.shape[0], short, long)
        return np.asarray(Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR))


def _detectron2_size(width: int, height: int, short: int, long: int) -> tuple[int, int]:
    """Round as `ResizeShortestEdge` does, but keep at least one pixel of a thin strip."""
    least = min(width, height)
    sides = [short if side == least else short / least * side for side in (width, height)]
    shrink = min(1.0, long / max(sides))
    return max(1, int(sides[0] * shrink + 0.5)), max(1, int(sides[1] * shrink + 0.5))
