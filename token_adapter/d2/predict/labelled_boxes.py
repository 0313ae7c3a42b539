"""`predict --boxes`: a copy of a COCO file in which each box has its mask."""

from __future__ import annotations

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from token_adapter.d2.data import shapes
from token_adapter.d2.data.coco_json import Record, naming, read_coco_json, read_id
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.modeling.build import config_digest
from token_adapter.d2.modeling.classes import Classes
from token_adapter.d2.predict.boxes import within
from token_adapter.d2.predict.results import (
    UNFINISHED,
    MediaFile,
    Picture,
    ResultFolder,
    name_files,
)
from token_adapter.d2.predict.run import LONGEST_JPEG
from token_adapter.errors import InputError
from token_adapter.io.digest import digest
from token_adapter.io.overlay import NoOverlay, Overlay
from token_adapter.io.photos import as_pixels, encoded_picture, photo_size
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.io.writing import Outputs
from token_adapter.metrics.runs import encode_masks

MOST_NAMED = 20  # faults; the rest are counted


class Box(NamedTuple):
    place: int  # among the file's annotations
    corners: list[float]
    category: int  # a place among the file's categories


class BoxFile:
    """The labels, matched to photos. What cannot get a mask is named now, and stays as it is."""

    def __init__(self, path: Path, photos: Sequence[Path]) -> None:
        self.path, self.faults, checked = path, 0, read_coco_json(path)
        self.contents = json.loads(path.read_bytes())  # as its tool wrote it
        self.annotations: list[Record] = self.contents.get("annotations") or []
        self.categories: Classes = checked["categories"]
        self.names = [
            f"annotation {one.get('id', f'number {n}')}"
            for n, one in enumerate(self.annotations, 1)
        ]
        places = defaultdict[Any, list[int]](list)
        for place, entry in enumerate(self.annotations):
            with naming(path, self.names[place]):
                if not shapes.flag(entry.get("iscrowd"), "iscrowd", 0):
                    places[read_id(entry, "image_id")].append(place)
        self.wanted = sum(map(len, places.values()))
        found = _matched(checked["images"], photos)
        if not found:
            example = f", such as {checked['images'][0]['file_name']}" if checked["images"] else ""
            raise InputError(f"none of the photos is among the images of {path}{example}")
        self.boxes: dict[Path, list[Box]] = {photo: [] for photo in found.values()}
        for image, written in zip(checked["images"], self.contents["images"], strict=True):
            own, photo = places.pop(image["id"], []), found.get(image["id"])
            try:
                height, width = _size(image, photo)
            except InputError as error:
                if own:
                    self.report(f"the boxes of {image['file_name']}: {error}")
                continue
            assert photo is not None
            written.update(
                {k: v for k, v in (("height", height), ("width", width)) if k not in image}
            )
            self.boxes[photo] += self._boxes(own, image["file_name"], height, width)
        for image_id, (first, *_) in places.items():
            self.report(f"{self.names[first]}: the file does not list its image, {image_id!r}")

    def _boxes(self, places: list[int], name: str, height: int, width: int) -> Iterator[Box]:
        categories = {category["id"]: index for index, category in enumerate(self.categories)}
        for place in places:
            entry = self.annotations[place]
            try:
                if (box := shapes.read_box(entry.get("bbox"))) is None:
                    raise ValueError("has no box, or one without area")
                if (category := read_id(entry, "category_id")) not in categories:
                    raise ValueError(f"uses the category {category!r}, which is not listed")
                corners = [*box[:2], box[0] + box[2], box[1] + box[3]]
                yield Box(place, within(corners, height, width), categories[category])
            except (ValueError, TypeError) as error:
                self.report(f"{self.names[place]} of {name} {error}")

    def report(self, fault: str) -> None:
        self.faults += 1
        if self.faults <= MOST_NAMED:
            tqdm.write(f"no mask: {fault}", file=sys.stderr)


def _matched(images: Sequence[Record], photos: Sequence[Path]) -> dict[Any, Path]:
    """Find each image's photo: the nearest whose path ends as its `file_name` does.

    Tools also write paths of other machines, so a last part that is unique on both sides will do.
    """
    by_name, found = defaultdict[str, list[Path]](list), {}
    for photo in photos:
        by_name[photo.name].append(photo)
    wanted = {image["id"]: PurePosixPath(image["file_name"]) for image in images}
    uses = Counter(path.name for path in {*wanted.values()})
    claims = defaultdict[Path, set[PurePosixPath]](set)
    for path in {*wanted.values()}:
        for photo in by_name[path.name]:
            if photo.absolute().parts[-len(path.parts) :] == path.parts:
                claims[photo].add(path)
    for image_id, path in wanted.items():
        alike = by_name[path.name]
        own = [p for p in alike if claims[p] and max(claims[p], key=lambda c: len(c.parts)) == path]
        own = own or alike * (uses[path.name] == 1)
        if len(own) == 1:
            found[image_id] = own[0]
    return found


def _size(image: Record, photo: Path | None) -> tuple[int, int]:
    if photo is None:
        raise InputError("none of the photos has that name, or several have")
    height, width = photo_size(photo)
    if (listed := (image.get("width", width), image.get("height", height))) != (width, height):
        raise InputError(
            f"{photo} is {width} x {height} when upright, but the labels say "
            f"{listed[0]} x {listed[1]}"
        )
    return height, width


class BoxRun(ResultFolder):
    """Like `PredictionRun`, it keeps each photo's result in a log until all are done."""

    def __init__(
        self, predictor: Predictor, labels: BoxFile, out: Outputs, has_overlays: bool
    ) -> None:
        super().__init__(out, name_files([*labels.boxes]), predictor.tasks, has_overlays)
        self.check()
        self.predictor, self.labels, self.reused, self.replaced = predictor, labels, 0, 0
        names = [category["name"] for category in labels.categories]
        key = digest(config_digest(predictor.cfg, predictor.model), names, has_overlays)
        self.log = ResumeLog(out.folder / UNFINISHED / "boxes.jsonl", key)

    def run(self) -> None:
        for source in progress(self.sources, unit="photo", leave=False):
            try:
                self._predict(source)
            except InputError as error:
                self.labels.report(f"the boxes of {source.path}: {error}")
        self.write(self.log, self.labels.categories)
        self.log.discard()
        with suppress(OSError):  # it holds someone else's files too
            (self.out.folder / UNFINISHED).rmdir()

    def _predict(self, source: MediaFile) -> None:
        boxes, source.hashed = self.labels.boxes[source.path], digest(source.path)
        key = digest(source.hashed, [box[1:] for box in boxes])
        if key in self.log:
            self.reused += 1
        else:
            self.log.add(key, self._entry(as_pixels(source.path), boxes, source.path))
        source.done.append(Picture(key, None, None))

    def _entry(self, pixels: NDArray[np.uint8], boxes: list[Box], name: Path) -> Record:
        overlay: Overlay = NoOverlay()
        if self.has_overlays:
            overlay = Overlay(pixels, min(max(pixels.shape[:2]), LONGEST_JPEG))
        found = self.predictor.find_in_boxes(pixels, [box.corners for box in boxes], name)
        pairs = (
            zip(some.pred_masks.cpu(), some.scores.tolist(), strict=True)
            for some in found.instances or ()
        )
        masks = []
        for box, (mask, score) in zip(boxes, chain.from_iterable(pairs), strict=True):
            (left, top), (right, bottom) = (
                map(math.floor, box.corners[:2]),
                map(math.ceil, box.corners[2:]),
            )
            # In COCO's format a box bounds its mask.
            mask[:top] = mask[bottom:] = mask[:, :left] = mask[:, right:] = False
            overlay.add(mask.numpy(), box.category, "", is_thing=True)
            overlay.add_box(box.corners, box.category, self.labels.categories[box.category]["name"])
            (runs,) = encode_masks(mask[None])
            runs["counts"] = runs["counts"].decode()
            masks.append(
                {"segmentation": runs, "area": int(mask.count_nonzero()), "predicted_iou": score}
            )
        drawn = {"overlays": encoded_picture(overlay.draw(), "JPEG")} if self.has_overlays else {}
        return {"masks": masks, **drawn}

    def _write_annotations(self, log: Mapping[str, Record], classes: Classes) -> None:
        labels = self.labels
        for _, source, picture in self._numbered():
            for box, mask in zip(labels.boxes[source.path], log[picture.key]["masks"], strict=True):
                entry = labels.annotations[box.place]
                if mask["area"]:
                    self.instances += 1
                    self.replaced += bool(entry.get("segmentation"))
                    entry.update(mask, iscrowd=entry.get("iscrowd", 0))
                else:
                    labels.report(f"{labels.names[box.place]} of {source.path}: SAM found nothing")
        self.out.write_json(self.files[0], labels.contents, indent=None)
