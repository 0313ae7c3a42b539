"""Segmenter's way of resizing a photo."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray

from token_adapter.d2.modeling.inputs import InputMaker


class SegmenterInputs(InputMaker):
    mode = "plain"

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.keeps_original = cfg.TEST.AUG.ENABLED

    def usual(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        item = super().usual(photo)
        return item | {"original": photo} if self.keeps_original else item

    def fitted(self, photo: NDArray[np.uint8], short: int, long: int) -> NDArray[Any]:
        """The protocol has no antialiasing."""
        scale = min(short / min(photo.shape[:2]), long / max(photo.shape[:2]))
        height, width = (max(1, int(side * scale + 0.5)) for side in photo.shape[:2])
        return cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)
