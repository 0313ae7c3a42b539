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
from token_adapter.d2.modeling.classes import Classes
from token_adapter.io.videos import write_video
from token_adapter.io.writing import Outputs, json_text

UNFINISHED, EARLIER = "unfinished", "earlier"
FOLDERS = "overlays", "panoptic", UNFINISHED, EARLIER
MANIFEST, FORMAT = ".token-adapter-predicted", 1  # the hashes of the files that the result is of
LONGEST_NAME = 235  # bytes, with room for numbers and a suffix

_FILES = dict.fromkeys(("instance", "detection", "prompted"), "instances.json")
_FILES |= {"panoptic": "panoptic.json", "semantic": "semantic.json"}


class Picture(NamedTuple):
    key: str  # of its entry in the log
    number: int | None  # of a page or a frame
    time: float | None  # of a frame, in seconds


@dataclass
class MediaFile:
    """A photo, a file of pages, an animation or a video."""

    path: Path
    name: str  # of its outputs
    hashed: str = ""
    done: list[Picture] = field(default_factory=list)
    end: float = 0  # the time at which its last frame ends
    is_faulty: bool = False

    def file(self, picture: Picture, suffix: str) -> str:
        number = "" if picture.number is None else f"/{picture.number:06d}"
        return f"{self.name}{number}.{suffix}"


def name_files(paths: Sequence[Path]) -> list[MediaFile]:
    """Name each by its stem, and by its number too where that is taken or too long."""
    stems, sources = Counter(path.stem.lower() for path in paths), []
    for number, path in enumerate(paths, start=1):
        name = path.stem.encode(errors="replace")[:LONGEST_NAME].decode(errors="ignore")
        if name != path.stem or stems[name.lower()] > 1 or not name.strip("."):
            name += f".{number}"
            while name.lower() in stems:
                name += "_"
        sources.append(MediaFile(path, name))
    return sources


class ResultFolder:
    """Writes from a log of entries, one at a time, so memory does not grow with a video."""

    def __init__(
        self, out: Outputs, sources: list[MediaFile], tasks: Sequence[str], has_overlays: bool
    ) -> None:
        self.out, self.sources, self.has_overlays = out, sources, has_overlays
        self.files = list(dict.fromkeys(_FILES[task] for task in tasks))
        self.instances = 0
        self.moved_to: Path | None = None  # where an earlier result went

    def check(self) -> None:
        """Refuse now if a file is in the way, whatever kind each source turns out to be."""
        self.out.check(MANIFEST, *self.files)
        places = [("overlays", "jpg"), ("overlays", "mp4")] * self.has_overlays
        for folder, suffix in places + [("panoptic", "png")] * ("panoptic.json" in self.files):
            for source in self.sources:
                frames = (self.out.folder / folder / source.name).glob(f"[0-9]*.{suffix}")
                names = (path.relative_to(self.out.folder) for path in frames)
                self.out.check(f"{folder}/{source.name}.{suffix}", *names)

    def write(self, log: Mapping[str, Record], classes: Classes) -> None:
        self.check()
        earlier = self.out.own_files("overlays", "panoptic", *_FILES.values())
        hashes = sorted({source.hashed for source in self.sources if source.done})
        if earlier and not self._is_redone(hashes):
            self._move_aside(earlier)
        self.out.write_json(MANIFEST, {"format": FORMAT, "files": hashes})
        written = {name for source in self.sources for name in self._write_pictures(source, log)}
        self._write_annotations(log, classes)
        for name in {*earlier} - written - {*self.files}:
            self.out.remove(name)
        for folder in {parent for name in earlier for parent in Path(name).parents[:-1]}:
            for empty in (folder, *folder.parents[:-1]):
                with suppress(OSError):
                    (self.out.folder / empty).rmdir()

    def _is_redone(self, hashes: list[str]) -> bool:
        """Say if this run has a result for every file that the earlier one had."""
        path = self.out.folder / MANIFEST
        return path.exists() and {*json.loads(path.read_bytes()).get("files", [""])} <= {*hashes}

    def _move_aside(self, names: list[str]) -> None:
        places = (self.out.folder / EARLIER / str(number) for number in count(1))
        self.moved_to = next(place for place in places if not place.exists())
        for name in names:
            (self.moved_to / name).parent.mkdir(parents=True, exist_ok=True)
            (self.out.folder / name).rename(self.moved_to / name)

    def _write_pictures(self, source: MediaFile, log: Mapping[str, Record]) -> Iterator[str]:
        """Yield the name of each file as it is written."""
        is_clip = any(picture.time is not None for picture in source.done)
        if self.has_overlays and is_clip:
            frames = ((p.time or 0, base64.b64decode(log[p.key]["overlays"])) for p in source.done)
            with self.out.writing(name := f"overlays/{source.name}.mp4") as scratch:
                write_video(scratch, frames, source.end)
            yield name
        kinds = {"overlays": "jpg"} if self.has_overlays and not is_clip else {}
        kinds |= {"panoptic": "png"} if "panoptic.json" in self.files else {}
        for folder, suffix in kinds.items():
            for picture in source.done:
                name = f"{folder}/{source.file(picture, suffix)}"
                self.out.write_bytes(name, base64.b64decode(log[picture.key][folder]))
                yield name

    def _numbered(self) -> Iterator[tuple[int, MediaFile, Picture]]:
        """Give each picture its id. A skipped file keeps one, so that the others' stay the same."""
        first = 1
        for source in self.sources:
            for image_id, picture in enumerate(source.done, first):
                yield image_id, source, picture
            first += len(source.done) or 1

    def _write_annotations(self, log: Mapping[str, Record], classes: Classes) -> None:
        def images() -> Iterator[Record]:
            for image_id, source, picture in self._numbered():
                time = picture.time and round(picture.time, 6)
                place = {"frame_index": picture.number, "time": time}
                image = {"id": image_id, "file_name": str(source.path), **log[picture.key]["size"]}
                yield image | {key: value for key, value in place.items() if value is not None}

        def annotations(name: str) -> Iterator[Record]:
            ids = count(1)
            for image_id, source, picture in self._numbered():
                listed = log[picture.key][name]
                if name == "panoptic.json":
                    file = source.file(picture, "png")
                    yield {"image_id": image_id, "file_name": file, "segments_info": listed}
                else:
                    self.instances += len(listed) * (name == "instances.json")
                    yield from (one | {"id": next(ids), "image_id": image_id} for one in listed)

        with ExitStack() as whole:  # none replaces its earlier file until all are written
            for name in self.files:
                lists = {"images": images(), "annotations": annotations(name)}
                with whole.enter_context(self.out.writing(name)).open("w") as file:
                    file.write('{"info": {}')
                    for key, records in (lists | {"categories": iter(classes)}).items():
                        file.write(f',\n"{key}": [\n')
                        for place, record in enumerate(records):
                            file.write("," * bool(place) + json_text(record, indent=None))
                        file.write("]")
                    file.write("}\n")
