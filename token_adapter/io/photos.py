"""Finding and reading users' photos, and images that hold labels."""

from __future__ import annotations

import base64
import io
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from token_adapter.errors import InputError

PACKAGED_PHOTOS = Path(__file__).parents[1] / "sample/photos"  # its README credits them
Photo = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8] | Tensor
MAX_PIXELS = 260_000_000  # above the 200 to 250 million of the largest camera sensors
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm"}
_DIM = 2**14  # sensors of 10 to 14 bits save to 16-bit files, which do not say so
_UNCLEAR = "so white is unclear: save it with 8 bits, or stretched to 0 to 65535"
MAX_LABEL = 2**16 - 1  # of a class in a semantic label image


@contextmanager
def opened(path: str | Path | io.BytesIO) -> Iterator[Image.Image]:
    """Open a photo or a label image, refusing one of over `MAX_PIXELS` from its header."""
    # Pillow's own limit is global, and lower than what cameras produce.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"{stored.width} x {stored.height} is over {MAX_PIXELS:,} pixels")
            yield stored
    except (OSError, ValueError, SyntaxError) as error:
        name = "the photo's bytes" if isinstance(path, io.BytesIO) else path
        raise InputError(f"cannot read {name}: {error}") from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def photo_size(path: str | Path) -> tuple[int, int]:
    """Return the upright height and width, from the header alone."""
    with opened(path) as stored:
        # The base class reads no pixels in search of more tags. A TIFF's size is upright already.
        orientation = Image.Image.getexif(stored).get(ExifTags.Base.Orientation)
        is_turned = orientation in (5, 6, 7, 8) and stored.format != "TIFF"
        return stored.size if is_turned else (stored.height, stored.width)


def read_photo(path: str | Path | io.BytesIO) -> NDArray[np.uint8]:
    """Return RGB (H, W, 3) as a viewer shows it: upright, and transparency on white."""
    with opened(path) as stored:
        pixels = pixels_of(stored)
        # Pillow keeps the high byte of a 16-bit colour, and does not say so.
        if stored.format in ("PNG", "TIFF") and 0 < pixels.max() < _DIM >> 8:
            import cv2

            file = path.getvalue() if isinstance(path, io.BytesIO) else Path(path).read_bytes()
            values = cv2.imdecode(
                np.frombuffer(file, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
            )
            if values is not None and values.dtype == np.uint16:
                _from_16_bits(values)
        return pixels


def pixels_of(stored: Image.Image) -> NDArray[np.uint8]:
    """Like `read_photo`, for an open image. A ValueError says that its range is unclear."""
    image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these
        image = _from_16_bits(np.asarray(image))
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


def encoded_picture(picture: Image.Image, kind: str) -> str:
    """Return a `PNG` or `JPEG` file as text, for a resume log. `base64.b64decode` undoes it."""
    picture.save(file := io.BytesIO(), kind, quality=90)
    return base64.b64encode(file.getvalue()).decode()


def readable_photos(sources: Iterable[Path], limit: int | None = None) -> list[Path]:
    """Return the first photos of `find_photos`. Bad files are reported, and left out."""
    paths, readable = find_photos(sources)[:limit], []
    for path in paths:
        try:
            read_photo(path)
            readable.append(path)
        except InputError as error:
            print(f"skipped: {error}", file=sys.stderr)
    if paths and not readable:
        raise InputError("none of the photos can be read")
    return readable


def as_pixels(photo: Photo) -> NDArray[np.uint8]:
    """Like `read_photo`, for a photo in any form."""
    if isinstance(photo, str | os.PathLike):
        return read_photo(Path(photo))
    if isinstance(photo, bytes | bytearray | memoryview):
        return read_photo(io.BytesIO(photo))
    if isinstance(photo, Tensor):
        photo = _from_tensor(photo.detach().cpu())
    if not isinstance(photo, Image.Image):
        array = np.asarray(photo)
        is_picture = array.ndim == 2 or array.shape[2:] in ((3,), (4,))
        if array.dtype != np.uint8 or not (is_picture and array.size):
            raise InputError(
                "a photo is a path, a file's bytes, a PIL image, a tensor (3, H, W) or a uint8 "
                f"array (H, W, 3) in RGB, got {array.dtype} of shape {array.shape}"
            )
        photo = Image.fromarray(array)
    try:
        return pixels_of(photo)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the photo: {error}") from error


def _from_tensor(photo: Tensor) -> NDArray[Any]:
    """As in torchvision, channels come first, and floats run from 0 to 1."""
    if photo.is_floating_point():
        if not (photo.numel() and photo.min() >= 0 and photo.max() <= 1):
            raise InputError("a photo of floats runs from 0 to 1, and is not normalised")
        photo = (255 * photo.float()).round().byte()
    if photo.dim() == 3 and len(photo) in (1, 3, 4):
        photo = photo[0] if len(photo) == 1 else photo.permute(1, 2, 0)
    return photo.numpy()
