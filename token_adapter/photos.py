"""Finding and reading users' photos."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from token_adapter.errors import InputError

MAX_PIXELS = 260_000_000  # above the 200 to 250 million of the largest camera sensors
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm"}
_DIM = 2**14  # sensors of 10 to 14 bits save to 16-bit files, which do not say so
_UNCLEAR = "so white is unclear: save it with 8 bits, or stretched to 0 to 65535"


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """Open a photo or a label image, refusing one of over `MAX_PIXELS` from its header."""
    # Pillow's own limit is global, and lower than what cameras produce.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"{stored.width} x {stored.height} is over {MAX_PIXELS:,} pixels")
            yield stored
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def photo_size(path: str | Path) -> tuple[int, int]:
    """Return the upright height and width, from the header alone."""
    with opened(path) as stored:
        # The base class reads no pixels in search of more tags. A TIFF's size is upright already.
        orientation = Image.Image.getexif(stored).get(ExifTags.Base.Orientation)
        is_turned = orientation in (5, 6, 7, 8) and stored.format != "TIFF"
        return stored.size if is_turned else (stored.height, stored.width)


def read_photo(path: str | Path) -> NDArray[np.uint8]:
    """Return RGB (H, W, 3) as a viewer shows it: upright, and transparency on white."""
    with opened(path) as stored:
        return pixels_of(stored)


def pixels_of(stored: Image.Image) -> NDArray[np.uint8]:
    """Like `read_photo`, for an open image. A ValueError says that its range is unclear."""
    is_deep = any(";16" in str(tile[3]) for tile in getattr(stored, "tile", ()))
    image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these
        image = _from_16_bits(np.asarray(image))
    elif is_deep and stored.format != "BMP":  # Pillow has kept the high byte of each colour
        colours = np.asarray(image.convert("RGB"))
        if 0 < (high := int(colours.max())) < _DIM >> 8:
            low = int(colours.min()) << 8
            raise ValueError(f"its 16 bits run from {low} to about {high << 8 | 255}, {_UNCLEAR}")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _from_16_bits(values: NDArray[Any]) -> Image.Image:
    low, high = values.min().item(), values.max().item()
    if values.dtype.kind == "f":
        raise ValueError(f"it holds fractions from {low:.4g} to {high:.4g}, {_UNCLEAR}")
    if low < 0 or high >= 2**16 or 0 < high < _DIM:
        raise ValueError(f"its values of over 8 bits run from {low} to {high}, {_UNCLEAR}")
    return Image.fromarray((values >> 8).astype(np.uint8))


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
