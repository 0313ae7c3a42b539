"""Reading and writing video files, through OpenCV."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from token_adapter.errors import InputError

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg"}
COUNT_TOLERANCE = 0.02  # some containers only estimate their number of frames


class Video:
    """Iterates over RGB frames (H, W, 3). One that is cut short raises after its last frame."""

    def __init__(self, path: Path) -> None:
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its faults are reported below
        level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        self.path, self._capture = path, cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
        cv2.utils.logging.setLogLevel(level)
        self.rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frames = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for done in count():
            is_read, frame = self._capture.read()
            if is_read:
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            elif not done:
                raise InputError(f"cannot decode the video {self.path}")
            elif done < self.frames - max(1, COUNT_TOLERANCE * self.frames):
                raise InputError(f"{self.path} breaks off after {done} of {self.frames} frames")
            else:
                return


def write_video(path: Path, pictures: Iterable[bytes], rate: float) -> None:
    """Join picture files of one size as MPEG-4. An odd side gains a line, as the format needs."""
    writer = None
    for picture in pictures:
        frame: Any = cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR)
        height, width = frame.shape[:2]
        frame = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        code, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
        writer = writer or cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, code, rate, size)
        if not writer.isOpened():
            raise InputError(f"cannot encode a video of {width} x {height} at {rate:g} frames/s")
        writer.write(frame)
    if writer:
        writer.release()
