"""Predicting many photos and videos into a folder, so that no finished work is lost.

Each picture's result waits in a resume log, under a key made from all that it depends on. The
folder's own files are written from there at the end, so a resumed run equals a fresh one.
"""

from __future__ import annotations

import base64
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.models import config_digest
from token_adapter.d2.predict.annotate import annotate
from token_adapter.d2.predict.predictor import Predictor
from token_adapter.errors import InputError
from token_adapter.io import videos
from token_adapter.io.digest import digest, file_digest
from token_adapter.io.overlay import Overlay
from token_adapter.io.photos import encoded_picture, read_photo, segment_id_image
from token_adapter.io.resume import ResumeLog
from token_adapter.io.writing import Outputs

UNFINISHED = "unfinished"
FOLDERS = "overlays", "panoptic", UNFINISHED
LONGEST_NAME, LONGEST_JPEG = 235, 65500  # bytes, with room for numbers and a suffix; pixels

_FILES = dict.fromkeys(("instance", "detection", "prompted"), "instances.json")
_FILES |= {"panoptic": "panoptic.json", "semantic": "semantic.json"}


@dataclass
class MediaFile:
    """A photo or a video."""

    path: Path
    name: str  # of its outputs
    done: list[str] = field(default_factory=list)  # the keys of its pictures in the log
    rate: float = 0  # a video's frames per second

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in videos.SUFFIXES

    @property
    def overlay(self) -> str:
        return f"overlays/{self.name}.{'mp4' if self.is_video else 'jpg'}"

    def id_image(self, frame: int) -> str:
        return f"{self.name}/{frame:06d}.png" if self.is_video else f"{self.name}.png"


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


class PredictionRun:
    def __init__(
        self, predictor: Predictor, threshold: float | None, out: Outputs, sources: list[MediaFile]
    ) -> None:
        self.predictor, self.threshold, self.out, self.sources = predictor, threshold, out, sources
        self.reused = 0
        self.files = [_FILES[task] for task in predictor.tasks]
        self._check()
        model = digest(config_digest(predictor.cfg, predictor.model), predictor.classes, threshold)
        self.log = ResumeLog(out.folder / UNFINISHED / "pictures.jsonl", model)

    def _check(self) -> None:
        self.out.check(*self.files, *(source.overlay for source in self.sources))
        for source in self.sources if "panoptic.json" in self.files else []:
            frames = len(source.done) or 1
            self.out.check(*(f"panoptic/{source.id_image(frame)}" for frame in range(frames)))

    def predict(self, source: MediaFile) -> None:
        """After an InputError, the source still has the frames that were done."""
        try:
            key = file_digest(source.path)
        except OSError as error:
            raise InputError(f"cannot read {source.path}: {error.strerror}") from error
        if not source.is_video:
            self._stage(source, key, partial(read_photo, source.path))
            return
        video = videos.Video(source.path)
        source.rate = video.rate
        for frame in tqdm(video, source.name[:20], video.frames, unit="frame", leave=False):
            self._stage(source, key, frame.view)

    def _stage(self, source: MediaFile, key: str, read: Callable[[], NDArray[Any]]) -> None:
        key = f"{key} {len(source.done)}"
        if key in self.log:
            self.reused += 1
        else:
            photo = read()
            where = f"frame {len(source.done)} of {source.path}" if source.is_video else source.path
            found = self.predictor.find(photo, self.threshold, where)
            overlay = Overlay(photo, min(max(photo.shape[:2]), LONGEST_JPEG))
            result = annotate(found, overlay, self.predictor.classes)
            entry: Record = {
                "size": dict(zip(("height", "width"), photo.shape[:2], strict=True)),
                "instances.json": result.instances,
                "panoptic.json": result.segments,
                "semantic.json": result.regions,
                "overlay": encoded_picture(overlay.draw(), "JPEG"),
            }
            if found.panoptic is not None:
                ids = segment_id_image(found.panoptic[0].cpu().numpy())
                entry["ids"] = encoded_picture(ids, "PNG")
            self.log.add(key, entry)
        source.done.append(key)

    def publish(self) -> int:
        """Write the folder's files, and return the number of instances."""
        self._check()
        images, annotations, number = [], defaultdict[str, list[Any]](list), 0
        for source in self.sources:
            self._publish_pictures(source)
            for frame, key in enumerate(source.done):
                entry = self.log[key]
                image_id = number + frame + 1
                place = {"frame_index": frame} if source.is_video else {}
                images.append(
                    {"id": image_id, "file_name": str(source.path), **place, **entry["size"]}
                )
                for name in ("instances.json", "semantic.json"):
                    for one in entry[name]:
                        ids = {"id": len(annotations[name]) + 1, "image_id": image_id}
                        annotations[name].append(one | ids)
                picture = {"image_id": image_id, "file_name": source.id_image(frame)}
                annotations["panoptic.json"].append(
                    picture | {"segments_info": entry["panoptic.json"]}
                )
            number += len(source.done) or 1
        for name in self.files if images else []:
            contents = {"images": images, "annotations": annotations[name]}
            contents["categories"] = self.predictor.classes
            self.out.write_json(name, {"info": {}, **contents}, indent=None)
        if images:
            self.log.discard()
            with suppress(OSError):  # it holds someone else's files too
                (self.out.folder / UNFINISHED).rmdir()
        return len(annotations["instances.json"])

    def _publish_pictures(self, source: MediaFile) -> None:
        def pictures(kind: str) -> Iterator[bytes]:
            return (base64.b64decode(self.log[key][kind]) for key in source.done)

        if source.done and source.is_video:
            with self.out.writing(source.overlay) as scratch:
                videos.write_video(scratch, pictures("overlay"), source.rate)
        elif source.done:
            self.out.write_bytes(source.overlay, next(pictures("overlay")))
        for frame, picture in enumerate(pictures("ids") if "panoptic.json" in self.files else ()):
            self.out.write_bytes(f"panoptic/{source.id_image(frame)}", picture)
