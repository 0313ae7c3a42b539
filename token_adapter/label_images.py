"""Images that hold labels. The colours of COCO's panoptic ones spell segment ids."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from token_adapter.photos import opened

MAX_LABEL = 2**16 - 1  # of a class in a semantic label image


def read_label_image(path: str | Path, mode: str | None = None) -> NDArray[np.int32]:
    """Return the stored values, which for a palette image are its indices."""
    with opened(path) as image:
        if image.format == "JPEG":
            raise ValueError("it is a JPEG, whose compression changes labels")
        stored = np.asarray(image.convert(mode) if mode else image)
        if stored.dtype.kind == "f" and (stored % 1 != 0).any():
            raise ValueError("it holds fractions, not labels")
        return stored.astype(np.int32)


def read_segment_ids(path: str | Path) -> NDArray[np.int32]:
    """Decode a panoptic image to ids (H, W)."""
    colours = read_label_image(path, "RGB")
    return colours[..., 0] + (colours[..., 1] << 8) + (colours[..., 2] << 16)


def segment_id_image(ids: NDArray[np.integer]) -> Image.Image:
    """Encode ids (H, W)."""
    return Image.fromarray(np.stack([ids, ids >> 8, ids >> 16], axis=2).astype(np.uint8))
