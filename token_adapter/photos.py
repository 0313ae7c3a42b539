"""Finding and reading users' photos."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from token_adapter.errors import InputError

MAX_PIXELS = 260_000_000  # above the 200 to 250 million of the largest camera sensors
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm"}


def read_photo(path: str | Path) -> NDArray[np.uint8]:
    """Return RGB (H, W, 3) as a viewer shows it: upright, and transparency on white."""
    # Pillow's own limit is global, and lower than what cameras produce.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"{stored.width} x {stored.height} is over {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def find_photos(sources: Iterable[Path], skip: Collection[Path] = ()) -> list[Path]:
    """List the named files, and the photos below the named folders but not below `skip`."""
    photos = []
    for source in sources:
        if not source.is_dir():
            photos.append(source)
            continue
        found = [
            path
            for path in sorted(source.rglob("*"))
            if path.suffix.lower() in SUFFIXES
            and not path.name.startswith(".")
            and not any(path.resolve().is_relative_to(folder.resolve()) for folder in skip)
        ]
        if not found:
            raise InputError(f"there are no photos in {source}")
        photos += found
    return list(dict.fromkeys(photos))
