"""Images that hold labels. The colours of COCO's panoptic ones spell segment ids."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from token_adapter.errors import InputError


def read_label_image(path: str | Path, mode: str | None = None) -> NDArray[np.int32]:
    """Return the stored values, which for a palette image are its indices."""
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert(mode) if mode else image).astype(np.int32)
    except (OSError, SyntaxError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def read_segment_ids(path: str | Path) -> NDArray[np.int32]:
    """Decode a panoptic image to ids (H, W)."""
    colours = read_label_image(path, "RGB")
    return colours[..., 0] + (colours[..., 1] << 8) + (colours[..., 2] << 16)


def segment_id_image(ids: NDArray[np.integer]) -> Image.Image:
    """Encode ids (H, W)."""
    return Image.fromarray(np.stack([ids, ids >> 8, ids >> 16], axis=2).astype(np.uint8))
