"""COCO's panoptic images, whose colours spell segment ids."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def read_segment_ids(path: str | Path) -> NDArray[np.int32]:
    """Decode a file to ids (H, W)."""
    with Image.open(path) as image:
        colours = np.asarray(image.convert("RGB"), dtype=np.int32)
    return colours[..., 0] + (colours[..., 1] << 8) + (colours[..., 2] << 16)


def segment_id_image(ids: NDArray[np.integer]) -> Image.Image:
    """Encode ids (H, W)."""
    return Image.fromarray(np.stack([ids, ids >> 8, ids >> 16], axis=2).astype(np.uint8))
