"""Finding and reading users' photos, and images that hold labels."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from torch import Tensor

from token_adapter.errors import Failure, InputError, SkippedFiles
from token_adapter.io.folders import Listing
from token_adapter.io.pixels import pixels_of, tiff_tags

PACKAGED_PHOTOS = Path(__file__).parents[1] / "sample/photos"  # its README credits them
Photo = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8] | Tensor
MAX_PIXELS = 260_000_000  # above the 200 to 250 million of the largest camera sensors
MAX_LABEL = 2**16 - 1  # of a class in a semantic label image
_PREVIEW_OR_MASK = 0b101  # of a TIFF's NewSubfileType


class NotAPhotoError(InputError):
    """Pillow does not know what the file is."""

    def __str__(self) -> str:
        return f"cannot read {self.args[0]}: it is damaged, or not a picture such as JPEG or PNG"


@cache
def _add_formats() -> None:
    import_module("pillow_heif").register_heif_opener()
    import_module("pillow_avif")  # Pillow's own AVIF is not in conda-forge's build, nor before 11.3


@contextmanager
def decoding(path: str | Path | io.BytesIO) -> Iterator[None]:
    """Turn a failure to read `path` into an InputError that names it."""
    name = "the bytes given as a photo" if isinstance(path, io.BytesIO) else path
    _add_formats()
    try:
        yield
    except UnidentifiedImageError as error:
        raise NotAPhotoError(name) from error
    except MemoryError as error:
        raise InputError(f"cannot read {name}: there is not enough memory") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {name}: {error} See PIL.Image.MAX_IMAGE_PIXELS") from error
    except Exception as error:  # each decoder raises its own kinds
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"cannot read {name}: {cause}") from error


@contextmanager
def opened(path: str | Path | io.BytesIO) -> Iterator[Image.Image]:
    """Open a photo or a label image, refusing one of over `MAX_PIXELS` from its header."""
    with decoding(path), Image.open(path) as stored:
        # Pillow names these formats, such as HDF5, but has no decoder for them.
        if isinstance(stored, ImageFile.StubImageFile) or stored.format == "MPEG":
            raise UnidentifiedImageError
        yield checked(stored)


def checked(stored: Image.Image) -> Image.Image:
    if stored.width * stored.height > MAX_PIXELS:
        raise ValueError(f"{stored.width} x {stored.height} is over {MAX_PIXELS:,} pixels")
    return stored


def picture_numbers(stored: Image.Image) -> list[int]:
    """List a file's pages or frames for `seek`: not its previews, depth maps, masks or layers."""
    if stored.format in ("MPO", "PSD"):
        return [stored.tell()]
    numbers = range(int(stored.info.get("default_image", 0)), getattr(stored, "n_frames", 1))
    if stored.format != "TIFF":
        return list(numbers)
    pages = []
    for number in numbers:
        stored.seek(number)
        if not tiff_tags(stored).get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            pages.append(number)
    if not pages:
        raise ValueError("only a preview can be read, as of a camera's raw file: develop it first")
    stored.seek(pages[0])
    return pages


def photo_size(path: str | Path) -> tuple[int, int]:
    """Return the upright height and width, from the header alone."""
    with opened(path) as stored:
        width, height = stored.size
        if tags := tiff_tags(stored):  # whose `size` is upright only from Pillow 11
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        # The base class reads no pixels in search of more tags.
        orientation = Image.Image.getexif(stored).get(ExifTags.Base.Orientation)
        return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def read_photo(path: str | Path | io.BytesIO) -> NDArray[np.uint8]:
    """Return RGB (H, W, 3) as a viewer first shows it: upright, and transparency on white."""
    with opened(path) as stored:
        if stored.format == "TIFF":
            picture_numbers(stored)  # goes past previews
        return pixels_of(checked(stored))


def _read_single(path: Path | io.BytesIO) -> NDArray[np.uint8]:
    with opened(path) as stored:
        if (count := len(picture_numbers(stored))) > 1:
            raise ValueError(
                f"it holds {count} pages or frames: give them one by one, or use the command "
                "`predict`, which takes them all"
            )
        return pixels_of(checked(stored))


def is_named_photo(path: Path) -> bool:
    """Say if Pillow expects a picture under this suffix."""
    _add_formats()
    kind = Image.registered_extensions().get(path.suffix.lower(), "")
    return Image.MIME.get(kind, "").startswith("image/")


def _is_single_photo(path: Path) -> bool:
    try:
        with opened(path) as stored:
            return len(picture_numbers(stored)) == 1
    except InputError:
        return is_named_photo(path)  # so its fault is told when it is read


def find_photos(sources: Iterable[Path], limit: int | None = None) -> list[Path]:
    """List the named files, and the photos below the named folders. One line counts the rest."""
    listing, sources = Listing(_is_single_photo, "single photos"), list(sources)
    photos = listing.files(sources, limit)
    if sources != [PACKAGED_PHOTOS]:
        listing.report()
    return photos


@contextmanager
def _opened_labels(path: str | Path) -> Iterator[Image.Image]:
    with opened(path) as image:
        if image.format == "JPEG":
            raise ValueError("it is a JPEG, whose compression changes labels")
        yield image


def read_label_image(path: str | Path, mode: str | None = None) -> NDArray[np.int32]:
    """Return the stored values, which for a palette image are its indices."""
    with _opened_labels(path) as image:
        stored = np.asarray(image.convert(mode) if mode else image)
        if stored.dtype.kind == "f" and (stored % 1 != 0).any():
            raise ValueError("it holds fractions, not labels")
        return stored.astype(np.int32)


def read_segment_ids(path: str | Path) -> NDArray[np.int32]:
    """Decode a panoptic image to ids (H, W)."""
    with _opened_labels(path) as image:
        colours = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "RGBX")
        return np.frombuffer(colours, "<i4").reshape(image.height, image.width) & 0xFFFFFF


def segment_id_image(ids: NDArray[np.integer]) -> Image.Image:
    """Encode ids (H, W)."""
    values = np.ascontiguousarray(ids, "<i4")  # whose low three bytes are red, green and blue
    return Image.frombytes("RGB", ids.shape[::-1], values.data.cast("B"), "raw", "RGBX")


def encoded_picture(picture: Image.Image, kind: str) -> str:
    """Return a `PNG` or `JPEG` file as text, for a resume log. `base64.b64decode` undoes it."""
    picture.save(file := io.BytesIO(), kind, quality=90, compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def readable_photos(
    sources: Iterable[Path], limit: int | None = None, skipped: SkippedFiles | None = None
) -> list[Path]:
    """Return the first photos of `find_photos`. Bad files go to `skipped`."""
    paths, readable, skipped = find_photos(sources, limit), [], skipped or SkippedFiles()
    for path in paths:
        try:
            _read_single(path)
            readable.append(path)
        except InputError as error:
            skipped.add(Failure(path, error))
    if paths and not readable:
        raise InputError("none of the photos can be read")
    return readable


def as_pixels(photo: Photo) -> NDArray[np.uint8]:
    """Like `read_photo`, for a photo in any form. A file of several pictures is refused."""
    if isinstance(photo, str | os.PathLike):
        return _read_single(Path(photo))
    if isinstance(photo, bytes | bytearray | memoryview):
        return _read_single(io.BytesIO(photo))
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
        if array.shape[2:] == (3,):
            return array.copy()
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
