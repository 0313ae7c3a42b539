"""Predicting many photos and videos into a folder, so that no finished work is lost.

Each picture's result waits in a resume log, under a key made from all that it depends on. The
folder's own files are written from there at the end, so a resumed run equals a fresh one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.loop import predictions
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.engine.prompts import prompted_input
from token_adapter.d2.evaluation import coco_writer
from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.modeling.result import Result
from token_adapter.d2.predict.folder import UNFINISHED, MediaFile, Picture, ResultFolder
from token_adapter.d2.predict.labelled_boxes import cut_to_boxes
from token_adapter.errors import Failure, InputError, SkippedFiles, attempt
from token_adapter.io.digest import file_digest
from token_adapter.io.media import read_frames
from token_adapter.io.photos import encoded_picture
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog, resume_key


class _Source(NamedTuple):
    """A picture to run on or, without one, the fault that ended its file."""

    file: MediaFile
    picture: Picture | None
    pixels: Any  # RGB (H, W, 3), or a Failure

    def __str__(self) -> str:
        if self.picture is None or self.picture.number is None:
            return str(self.file.path)
        return f"frame {self.picture.number} of {self.file.path}"


class PredictionRun:
    """Keeps the objects that reach `threshold`, of the `classes` with these indices, or of all.

    `stride` skips frames, and no pages.
    """

    def __init__(
        self,
        predictor: Predictor,
        folder: ResultFolder,
        threshold: float | None = None,
        classes: Collection[int] | None = None,
        stride: int = 1,
    ) -> None:
        self.predictor, self.folder, self.classes, self.stride = predictor, folder, classes, stride
        self.threshold = predictor.checked_threshold(threshold)
        self.skipped, self.reused = SkippedFiles(), 0
        folder.check()
        shown = self.threshold, classes, folder.has_overlays, folder.categories
        key = resume_key(predictor.model, predictor.cfg, shown)
        self.log = ResumeLog(folder.outputs.folder / UNFINISHED / "pictures.jsonl", key)
        self._resumed = set(self.log)

    def predict(self) -> None:
        """Run on every picture that the log lacks. A file's fault is told, and the rest go on."""
        loop, model = self.predictor.loop, self.predictor.model
        launch = predictions(self.threshold)
        with closing(loop.run(model, self._sources(), self._load, launch)) as outcomes:
            for source, outcome in outcomes:
                failure: object = outcome
                if isinstance(outcome, Result):
                    failure = attempt(source, partial(self._keep, source, outcome), ())
                if isinstance(failure, Failure):
                    is_begun = any(picture.key in self.log for picture in source.file.pictures)
                    label = "incomplete" if is_begun else "skipped"
                    self.skipped.add(failure._replace(name=source.file.path), label)
                del source  # before the next photo, which may be huge, is read
        for file in self.folder.files:
            file.pictures = [picture for picture in file.pictures if picture.key in self.log]

    def publish(self) -> None:
        if any(file.pictures for file in self.folder.files):
            self.folder.write(self.log)
            self.log.discard()
            with suppress(OSError):  # it holds someone else's files too
                (self.folder.outputs.folder / UNFINISHED).rmdir()

    def _sources(self) -> Iterator[_Source]:
        for file in progress(self.folder.files, unit="file", leave=False):
            unfinished = self._unfinished(file)
            while source := attempt(file.path, partial(next, unfinished, None)):
                yield _Source(file, None, source) if isinstance(source, Failure) else source
                del source

    def _unfinished(self, file: MediaFile) -> Iterator[_Source]:
        """List the file's pictures in it, and yield those that the log lacks."""
        try:
            file.digest = file_digest(file.path)
        except OSError as error:
            raise InputError(f"cannot read {file.path}: {error.strerror}") from error
        with progress(desc=file.name[:20], unit=" frames", leave=False, delay=2) as bar:
            for frame in read_frames(file.path):
                bar.update(frame.number is not None)
                if frame.time is not None:
                    file.end = frame.time + frame.duration
                    if (frame.number or 0) % self.stride:
                        continue
                if file.boxes is not None and frame.number is not None:
                    raise InputError(f"{file.path} holds several pictures, and boxes are for one")
                picture = Picture(file.key(frame.number), frame.number, frame.time)
                file.pictures.append(picture)
                self.reused += picture.key in self._resumed  # and not a copy of a file of this run
                if picture.key not in self.log:
                    name = _Source(file, picture, None)
                    yield name._replace(pixels=attempt(name, frame.read))

    def _load(self, source: _Source) -> Record:
        if isinstance(source.pixels, Failure):
            raise source.pixels.error
        model, boxes = self.predictor.model, source.file.boxes
        if boxes is None:
            item = model.prepare(source.pixels)
        else:
            corners, classes = [box.corners for box in boxes], [box.category for box in boxes]
            item = prompted_input(model, source.pixels, corners, classes)
        return item | {"file_name": str(source)}

    def _keep(self, source: _Source, result: Result) -> None:
        assert source.picture is not None
        height, width = source.pixels.shape[:2]
        result, categories = result.clipped(height, width), self.folder.categories
        if self.classes is not None:
            result = result.with_classes(self.classes)
        if source.file.boxes is not None:
            result = cut_to_boxes(result, height, width)
        ids = {index: category["id"] for index, category in enumerate(categories)}
        entry: Record = {"size": {"height": height, "width": width}}
        if result.objects is not None:
            entry["instances.json"] = coco_writer.instance_annotations(result.objects, ids)
        if result.segments is not None:
            entry["panoptic.json"] = coco_writer.segment_annotations(result.segments, ids)
            entry["panoptic"] = coco_writer.segments_png(result.segments)
        if result.classes is not None:
            entry["semantic.json"] = coco_writer.semantic_annotations(result.classes, ids)
        if self.folder.has_overlays:
            entry["overlays"] = encoded_picture(draw(result, source.pixels, categories), "JPEG")
        self.log.add(source.picture.key, entry)
