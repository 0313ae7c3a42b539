"""The folder that `predict` writes: its names, its files, and what becomes of an earlier result."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.evaluation.coco_writer import write_dataset
from token_adapter.d2.modeling.meta_arch import OBJECT_TASKS
from token_adapter.d2.predict.labelled_boxes import Box, BoxFile
from token_adapter.io.digest import digest
from token_adapter.io.videos import write_video
from token_adapter.io.writing import EARLIER, Outputs

UNFINISHED = "unfinished"
FOLDERS = "overlays", "panoptic", UNFINISHED, EARLIER
MANIFEST, FORMAT = ".token-adapter-predicted", 1  # the hashes of the inputs that the result is of
LONGEST_NAME = 235  # bytes, with room for numbers and a suffix
INSTANCES, PANOPTIC = "instances.json", "panoptic.json"

_JSON_NAMES = dict.fromkeys(OBJECT_TASKS, INSTANCES)
_JSON_NAMES |= {"panoptic": PANOPTIC, "semantic": "semantic.json"}


class Picture(NamedTuple):
    key: str  # of its entry in the log
    number: int | None  # of a page or a frame
    time: float | None  # of a frame, in seconds


@dataclass
class MediaFile:
    """A photo, a file of pages, an animation or a video."""

    path: Path
    name: str  # of its outputs
    boxes: list[Box] | None = None  # that prompt the model
    digest: str = ""
    pictures: list[Picture] = field(default_factory=list)
    end: float = 0  # the time at which its last frame ends

    def key(self, number: int | None) -> str:
        prompts = (
            None if self.boxes is None else [(box.corners, box.category) for box in self.boxes]
        )
        return digest(self.digest, number or 0, prompts)

    def output_name(self, picture: Picture, suffix: str) -> str:
        number = "" if picture.number is None else f"/{picture.number:06d}"
        return f"{self.name}{number}.{suffix}"


def _output_names(paths: Sequence[Path]) -> Iterator[str]:
    """Name each by its stem, and by its number too where that is taken or too long."""
    stems = Counter(path.stem.lower() for path in paths)
    for number, path in enumerate(paths, start=1):
        name = path.stem.encode(errors="replace")[:LONGEST_NAME].decode(errors="ignore")
        if name != path.stem or stems[name.lower()] > 1 or not name.strip("."):
            name += f".{number}"
            while name.lower() in stems:
                name += "_"
        yield name


class ResultFolder:
    """Writes from a log of entries, one at a time, so memory does not grow with a video.

    With `labels`, the instances are written into a copy of that file.
    """

    def __init__(
        self,
        outputs: Outputs,
        paths: Sequence[Path],
        tasks: Sequence[str],
        categories: list[Record],
        has_overlays: bool,
        labels: BoxFile | None = None,
    ) -> None:
        self.outputs, self.categories, self.labels = outputs, categories, labels
        self.files = [
            MediaFile(path, name, labels.boxes[path] if labels else None)
            for path, name in zip(paths, _output_names(paths), strict=True)
        ]
        self.json_names = list(dict.fromkeys(_JSON_NAMES[task] for task in tasks))
        self.has_overlays, self.instances = has_overlays, 0
        self.moved_to: Path | None = None  # where an earlier result went
        self._suffixes = {"overlays": "jpg"} if has_overlays else {}  # of each folder's pictures
        if PANOPTIC in self.json_names:
            self._suffixes["panoptic"] = "png"

    def check(self) -> None:
        """Refuse now if a file is in the way, whatever kind each input turns out to be."""
        self.outputs.check(MANIFEST, *self.json_names)
        for file in self.files:
            if self.has_overlays:
                self.outputs.check(f"overlays/{file.name}.mp4")
            for folder, suffix in self._suffixes.items():
                frames = (self.outputs.folder / folder / file.name).glob(f"[0-9]*.{suffix}")
                names = (path.relative_to(self.outputs.folder) for path in frames)
                self.outputs.check(f"{folder}/{file.name}.{suffix}", *names)

    def write(self, log: Mapping[str, Record]) -> None:
        self.check()
        earlier = self.outputs.written_files("overlays", "panoptic", *_JSON_NAMES.values())
        of_labels = f" {self.labels.digest}" if self.labels else ""
        inputs = sorted({file.digest + of_labels for file in self.files if file.pictures})
        if earlier and not self._covers_earlier_run(inputs):
            self.moved_to = self.outputs.move_aside(earlier)
        self.outputs.write_json(MANIFEST, {"format": FORMAT, "files": inputs})
        written = {name for file in self.files for name in self._write_pictures(file, log)}
        if self.labels:
            self._write_labels(self.labels, log)
        else:
            self._write_annotations(log)
        for name in {*earlier} - written - {*self.json_names}:
            self.outputs.remove(name)
        for folder in {parent for name in earlier for parent in Path(name).parents[:-1]}:
            for empty in (folder, *folder.parents[:-1]):
                with suppress(OSError):
                    (self.outputs.folder / empty).rmdir()

    def _covers_earlier_run(self, inputs: list[str]) -> bool:
        path = self.outputs.folder / MANIFEST
        return path.exists() and {*json.loads(path.read_bytes()).get("files", [""])} <= {*inputs}

    def _write_pictures(self, file: MediaFile, log: Mapping[str, Record]) -> Iterator[str]:
        """Yield the name of each file as it is written."""
        is_clip = any(picture.time is not None for picture in file.pictures)
        for folder, suffix in self._suffixes.items():
            encoded = (base64.b64decode(log[picture.key][folder]) for picture in file.pictures)
            if folder == "overlays" and is_clip:
                times = (picture.time or 0 for picture in file.pictures)
                with self.outputs.writing(name := f"overlays/{file.name}.mp4") as scratch:
                    write_video(scratch, zip(times, encoded, strict=True), file.end)
                yield name
                continue
            for picture, contents in zip(file.pictures, encoded, strict=True):
                name = f"{folder}/{file.output_name(picture, suffix)}"
                self.outputs.write_bytes(name, contents)
                yield name

    def _numbered(self) -> Iterator[tuple[int, MediaFile, Picture]]:
        """Give each picture its id. A skipped file keeps one, so that the others' stay the same."""
        first = 1
        for file in self.files:
            for image_id, picture in enumerate(file.pictures, first):
                yield image_id, file, picture
            first += len(file.pictures) or 1

    def _write_labels(self, labels: BoxFile, log: Mapping[str, Record]) -> None:
        for _, file, picture in self._numbered():
            self.instances += labels.add_masks(file.path, log[picture.key][INSTANCES])
        self.outputs.write_json(INSTANCES, labels.contents, indent=None)

    def _write_annotations(self, log: Mapping[str, Record]) -> None:
        def images() -> Iterator[list[Record]]:
            for image_id, file, picture in self._numbered():
                image = {"id": image_id, "file_name": str(file.path), **log[picture.key]["size"]}
                if picture.number is not None:
                    image["frame_index"] = picture.number
                if picture.time is not None:
                    image["time"] = round(picture.time, 6)
                yield [image]

        def annotations(name: str) -> Iterator[list[Record]]:
            ids = count(1)
            for image_id, file, picture in self._numbered():
                entries = log[picture.key][name]
                if name == INSTANCES:
                    self.instances += len(entries)
                if name == PANOPTIC:
                    png = file.output_name(picture, "png")
                    yield [{"image_id": image_id, "file_name": png, "segments_info": entries}]
                else:
                    yield [entry | {"id": next(ids), "image_id": image_id} for entry in entries]

        with ExitStack() as stack:  # none replaces its earlier file until all are written
            for name in self.json_names:
                parts = {"images": images(), "annotations": annotations(name)}
                with stack.enter_context(self.outputs.writing(name)).open("w") as stream:
                    write_dataset(stream, {**parts, "categories": [self.categories]})
