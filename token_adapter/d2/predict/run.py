"""Predicting many photos and videos into a folder, so that no finished work is lost.

Each picture's result waits in a resume log, under a key made from all that it depends on. The
folder's own files are written from there at the end, so a resumed run equals a fresh one.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.modeling.build import config_digest
from token_adapter.d2.modeling.meta_arch import Found
from token_adapter.d2.predict.annotate import annotate, only_classes
from token_adapter.d2.predict.results import UNFINISHED, MediaFile, Picture, ResultFolder
from token_adapter.errors import InputError
from token_adapter.io.digest import digest, file_digest
from token_adapter.io.media import read_frames
from token_adapter.io.overlay import NoOverlay, Overlay
from token_adapter.io.photos import encoded_picture, segment_id_image
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.io.videos import Frame
from token_adapter.io.writing import Outputs

LONGEST_JPEG = 65500  # pixels
MOST_WAITING = 2**28  # bytes of pictures read ahead, after which a batch runs as it is

_Named = tuple[NDArray[np.uint8], str]


@dataclass(frozen=True)
class Options:
    threshold: float | None = None
    classes: tuple[int, ...] | None = None  # places among the model's classes; none for all
    stride: int = 1  # of frames, not of pages
    has_overlays: bool = True


class _Waiting(NamedTuple):
    source: MediaFile
    key: str
    pixels: NDArray[np.uint8]
    name: str


class PredictionRun:
    def __init__(
        self, predictor: Predictor, options: Options, out: Outputs, sources: list[MediaFile]
    ) -> None:
        self.predictor, self.options, self.sources = predictor, options, sources
        self.reused = 0
        self.folder = ResultFolder(out, sources, predictor.tasks, options.has_overlays)
        self.folder.check()
        model = config_digest(predictor.cfg, predictor.model)
        shown = options.threshold, options.classes, options.has_overlays
        self._unfinished = out.folder / UNFINISHED
        self.log = ResumeLog(
            self._unfinished / "pictures.jsonl", digest(model, predictor.classes, shown)
        )
        self._resumed, self._is_all_read = set(self.log), False
        self._waiting = deque[_Waiting]()  # read, and not yet in the log

    def predict(self) -> None:
        """Run on every picture that the log lacks. A file's fault is told, and the rest go on."""
        pictures = self._pictures()
        while not self._is_all_read:
            try:
                for found in self._find_all(self._while_few_wait(pictures)):
                    self._keep(self._waiting[0], found)
                    self._waiting.popleft()
                    del found
            except Exception as error:
                if not (self._waiting and _is_one_pictures_fault(error)):
                    raise
            while self._waiting:  # a batch does not say which of its pictures failed
                self._predict_alone(self._waiting.popleft())
        for source in self.sources:
            source.done = [picture for picture in source.done if picture.key in self.log]

    def publish(self) -> None:
        if any(source.done for source in self.sources):
            self.folder.write(self.log, self.predictor.classes)
            self.log.discard()
            with suppress(OSError):  # it holds someone else's files too
                self._unfinished.rmdir()

    def _find_all(self, pictures: Iterable[_Named]) -> Iterator[Found]:
        return self.predictor.find_all(pictures, self.options.threshold)

    def _while_few_wait(self, pictures: Iterator[_Named]) -> Iterator[_Named]:
        for picture in pictures:
            is_last = sum(one.pixels.nbytes for one in self._waiting) > MOST_WAITING
            yield picture
            if is_last:
                return
        self._is_all_read = True

    def _pictures(self) -> Iterator[_Named]:
        for source in progress(self.sources, unit="file", leave=False):
            try:
                yield from self._pictures_of(source)
            except InputError as error:
                self._report(source, str(error))

    def _pictures_of(self, source: MediaFile) -> Iterator[_Named]:
        try:
            source.hashed = file_digest(source.path)
        except OSError as error:
            raise InputError(f"cannot read {source.path}: {error.strerror}") from error
        for frame in _counted(read_frames(source.path), source.name[:20]):
            number = frame.number or 0
            if frame.time is not None:
                source.end = frame.time + frame.duration
                if number % self.options.stride:
                    continue
            key = f"{source.hashed} {number}"
            picture = Picture(key, frame.number, frame.time)
            if key in self.log:
                self.reused += key in self._resumed  # and not a copy of a file of this run
                source.done.append(picture)
                continue
            place = "" if frame.number is None else f"frame {number} of "
            self._waiting.append(_Waiting(source, key, frame.read(), f"{place}{source.path}"))
            source.done.append(picture)
            yield self._waiting[-1].pixels, self._waiting[-1].name

    def _predict_alone(self, picture: _Waiting) -> None:
        try:
            self._keep(picture, next(self._find_all([(picture.pixels, picture.name)])))
        except Exception as error:
            if not _is_one_pictures_fault(error):
                raise
            height, width = picture.pixels.shape[:2]
            too_large = f"there is not enough memory for its {width} x {height} pixels"
            cause = error if isinstance(error, InputError) else too_large
            self._report(picture.source, f"{picture.name}: {cause}")

    def _keep(self, picture: _Waiting, found: Found) -> None:
        height, width = picture.pixels.shape[:2]
        if self.options.classes is not None:
            found = only_classes(found, self.options.classes)
        overlay: Overlay = NoOverlay()
        if self.options.has_overlays:
            overlay = Overlay(picture.pixels, min(max(height, width), LONGEST_JPEG))
        result = annotate(found, overlay, self.predictor.classes)
        entry: Record = {
            "size": {"height": height, "width": width},
            "instances.json": result.instances,
            "panoptic.json": result.segments,
            "semantic.json": result.regions,
        }
        if found.panoptic is not None:
            ids = found.panoptic[0].cpu().numpy()
            entry["panoptic"] = encoded_picture(segment_id_image(ids), "PNG")
        if self.options.has_overlays:
            entry["overlays"] = encoded_picture(overlay.draw(), "JPEG")
        self.log.add(picture.key, entry)

    def _report(self, source: MediaFile, fault: str) -> None:
        if not source.is_faulty:
            is_begun = any(picture.number is not None for picture in source.done)
            tqdm.write(f"{'incomplete' if is_begun else 'skipped'}: {fault}", file=sys.stderr)
        source.is_faulty = True


def _counted(frames: Iterator[Frame], name: str) -> Iterator[Frame]:
    """Show a bar for a file of several pictures, once it has taken a while."""
    with progress(desc=name, unit=" frames", leave=False, delay=2) as bar:
        for frame in frames:
            yield frame
            if frame.number is not None:
                bar.update()


def _is_one_pictures_fault(error: Exception) -> bool:
    """On a CPU, torch and OpenCV have no exception of their own for a lack of memory."""
    signs = "can't allocate memory", "not enough memory", "bad_alloc", "Insufficient memory"
    is_typed = isinstance(error, InputError | MemoryError | torch.OutOfMemoryError)
    return is_typed or any(sign in str(error) for sign in signs)
