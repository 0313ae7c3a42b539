"""From a picture as it is stored to upright RGB of 8 bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

BAND = 2**20  # pixels converted at a time, so that a large photo is not held several times over
_DIM = 2**14  # sensors of 10 to 14 bits save to 16-bit files, which do not say so
_UNCLEAR = "so white is unclear: save it with 8 bits, or stretched to 0 to 65535"
_PREMULTIPLIED = (1,)  # a TIFF's ExtraSamples
_UPRIGHT: dict[Any, Image.Transpose] = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def tiff_tags(stored: Image.Image) -> Mapping[int, Any]:
    return getattr(stored, "tag_v2", {})


def pixels_of(stored: Image.Image) -> NDArray[np.uint8]:
    """Return RGB (H, W, 3), with transparency on white. A ValueError says what is unclear."""
    # Pillow keeps the high byte of a 16-bit colour, and says so only until it has loaded.
    is_deep = stored.format in ("PNG", "TIFF") and ";16" in str(getattr(stored, "tile", ""))
    stored.load()
    image = stored
    # Loading has turned a TIFF already.
    orientation = stored.format != "TIFF" and stored.getexif().get(ExifTags.Base.Orientation)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these
        image, is_deep = _from_16_bits(np.asarray(image)), False
    pixels = _as_rgb(image, _is_transparent(stored))
    if is_deep and (high := 256 * int(pixels.max()) + 255) < _DIM:
        raise ValueError(f"its values of over 8 bits run from 0 to {high} at most, {_UNCLEAR}")
    return pixels


def _as_rgb(image: Image.Image, is_transparent: bool) -> NDArray[np.uint8]:
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    rows = max(1, BAND // max(1, image.width))
    for top in range(0, image.height, rows):
        bottom = min(top + rows, image.height)
        band = image if rows >= image.height else image.crop((0, top, image.width, bottom))
        if is_transparent:
            band = Image.alpha_composite(
                Image.new("RGBA", band.size, "white"), band.convert("RGBA")
            )
        pixels[top:bottom] = np.asarray(band if band.mode == "RGB" else band.convert("RGB"))
    return pixels


def _is_transparent(stored: Image.Image) -> bool:
    """Tell transparency from a further band, such as infrared, which files also call alpha.

    Real transparency is mostly clear or opaque. A band mostly lies between, and is left out.
    """
    if stored.mode not in ("RGBA", "LA"):
        has_alpha = stored.mode[-1] in "Aa" or getattr(stored.palette, "mode", "") == "RGBA"
        return has_alpha or "transparency" in stored.info
    *colours, alpha = np.reshape(stored.histogram(), (-1, 256))
    clear, between, opaque = alpha[0], alpha[1:255].sum(), alpha[255]
    if all(np.count_nonzero(counts) == 1 for counts in colours):  # alpha is the whole picture
        return True
    if stored.format != "TIFF":
        return bool(between <= clear + opaque or np.count_nonzero(alpha) == 1)
    if between < opaque:  # clear pixels say nothing here: a map's empty margin is 0 in any band
        return True
    if tiff_tags(stored).get(ExifTags.Base.ExtraSamples) == _PREMULTIPLIED:
        raise ValueError("its last band is marked as premultiplied alpha: save it without that")
    return False


def _from_16_bits(values: NDArray[Any]) -> Image.Image:
    low, high = values.min().item(), values.max().item()
    if values.dtype.kind == "f":
        raise ValueError(f"it holds fractions from {low:.4g} to {high:.4g}, {_UNCLEAR}")
    if low < 0 or high >= 2**16 or 0 < high < _DIM:
        raise ValueError(f"its values of over 8 bits run from {low} to {high}, {_UNCLEAR}")
    return Image.fromarray((values >> 8).astype(np.uint8))
