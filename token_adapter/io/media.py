"""Every picture in a file of any kind: a photo, pages, an animation or a video."""

from __future__ import annotations

import mimetypes
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from token_adapter.errors import InputError
from token_adapter.io import photos
from token_adapter.io.pixels import pixels_of
from token_adapter.io.videos import (
    Frame,
    NotAVideoError,
    is_named_mjpeg,
    opened_video,
    video_frames,
)

_ANIMATED = "GIF", "PNG", "WEBP", "AVIF", "FLI"  # Pillow's formats whose pictures have times
_USUAL_DELAY = 100  # milliseconds for which browsers show a frame that names none


def is_media(path: Path) -> bool:
    """Say if Pillow or FFmpeg opens it. If neither does, a name such as theirs means damage."""
    is_named_video = (mimetypes.guess_type(f"file{path.suffix}")[0] or "").startswith("video/")
    if is_named_video or photos.is_named_photo(path):
        return True
    try:
        with photos.opened(path):
            return True
    except InputError:
        pass
    try:
        with opened_video(path):
            return True
    except NotAVideoError:
        return False


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield a file's pictures. An InputError may come after some of them."""
    kind = None
    try:
        with photos.opened(path) as stored:
            numbers = photos.picture_numbers(stored)
            if stored.format == "JPEG" and is_named_mjpeg(path):
                numbers, kind = [], "mjpeg"
    except photos.NotAPhotoError:
        numbers = []
    if not numbers:
        try:
            yield from video_frames(path, kind)
        except NotAVideoError as error:
            raise photos.NotAPhotoError(path) from error
    elif len(numbers) == 1:
        yield Frame(partial(photos.read_photo, path))
    else:
        yield from _pictures(path, numbers)


def _pictures(path: Path, numbers: list[int]) -> Iterator[Frame]:
    def read() -> NDArray[np.uint8]:
        with photos.decoding(path):
            return pixels_of(photos.checked(stored))

    with photos.decoding(path):
        stored, time = Image.open(path), 0.0
    with stored:
        for index, number in enumerate(numbers):
            with photos.decoding(path):
                stored.seek(number)
                if stored.format in _ANIMATED:
                    stored.load()  # WebP and AVIF learn the duration only now
            if stored.format in _ANIMATED:
                duration = (stored.info.get("duration") or _USUAL_DELAY) / 1000
                yield Frame(read, index, time, duration)
                time += duration
            else:
                yield Frame(read, index)
