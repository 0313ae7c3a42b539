"""Predicting many photos and videos into a folder, so that no finished work is lost.

Each picture's result waits in `unfinished/`, under a name made from all that it depends on. The
folder's own files are written from there at the end, so a resumed run equals a fresh one.
"""

from __future__ import annotations

import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from token_adapter.d2.fingerprints import fingerprint, model_fingerprint
from token_adapter.d2.outputs import Outputs
from token_adapter.d2.predictions import annotate
from token_adapter.d2.predictor import Predictor
from token_adapter.errors import InputError
from token_adapter.files import write_json
from token_adapter.label_images import segment_id_image
from token_adapter.photos import read_photo
from token_adapter.pictures import videos
from token_adapter.pictures.overlay import Overlay
from token_adapter.pictures.sheet import save_picture

UNFINISHED = "unfinished"
FOLDERS = "overlays", "panoptic", UNFINISHED
LONGEST_NAME, LONGEST_JPEG = 235, 65500  # bytes, with room for numbers and a suffix; pixels

_STAGED = re.compile(r"([0-9a-f]{16}-\d{6,}|\.partial-\w+)\.(jpg|png|json)")
_FILES = dict.fromkeys(("instance", "detection", "prompted"), "instances.json")
_FILES |= {"panoptic": "panoptic.json", "semantic": "semantic.json"}


@dataclass
class Source:
    """A photo or a video."""

    path: Path
    name: str  # of its outputs
    done: list[str] = field(default_factory=list)  # the names of its pictures in `unfinished/`
    rate: float = 0  # a video's frames per second

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in videos.SUFFIXES

    @property
    def overlay(self) -> str:
        return f"overlays/{self.name}.{'mp4' if self.is_video else 'jpg'}"

    def id_image(self, frame: int) -> str:
        return f"{self.name}/{frame:06d}.png" if self.is_video else f"{self.name}.png"


def name_sources(paths: Sequence[Path]) -> list[Source]:
    """Name each by its stem, and by its number too where that is taken or too long."""
    stems, sources = Counter(path.stem.lower() for path in paths), []
    for number, path in enumerate(paths, start=1):
        name = path.stem.encode(errors="replace")[:LONGEST_NAME].decode(errors="ignore")
        if name != path.stem or stems[name.lower()] > 1 or not name.strip("."):
            name += f".{number}"
            while name.lower() in stems:
                name += "_"
        sources.append(Source(path, name))
    return sources


class PredictionRun:
    def __init__(
        self, predictor: Predictor, threshold: float | None, out: Outputs, sources: list[Source]
    ) -> None:
        self.predictor, self.threshold, self.out, self.sources = predictor, threshold, out, sources
        self.staging, self.reused = out.folder / UNFINISHED, 0
        self.files = [_FILES[task] for task in predictor.tasks]
        self._check()
        model = model_fingerprint(predictor.cfg, predictor.model)
        self._key = fingerprint(model, predictor.classes, threshold)

    def _check(self) -> None:
        self.out.check(*self.files, *(source.overlay for source in self.sources))
        for source in self.sources if "panoptic.json" in self.files else []:
            frames = len(source.done) or 1
            self.out.check(*(f"panoptic/{source.id_image(frame)}" for frame in range(frames)))

    def predict(self, source: Source) -> None:
        """After an InputError, the source still has the frames that were done."""
        try:
            key = fingerprint(self._key, source.path)
        except OSError as error:
            raise InputError(f"cannot read {source.path}: {error.strerror}") from error
        if not source.is_video:
            self._stage(source, key, partial(read_photo, source.path))
            return
        video = videos.Video(source.path)
        source.rate = video.rate
        for frame in tqdm(video, source.name[:20], video.frames, unit="frame", leave=False):
            self._stage(source, key, frame.view)

    def _stage(self, source: Source, key: str, read: Callable[[], NDArray[Any]]) -> None:
        stem = self.staging / f"{key}-{len(source.done):06d}"
        suffixes = [".json", ".jpg", *[".png"] * ("panoptic.json" in self.files)]
        if all(stem.with_suffix(suffix).exists() for suffix in suffixes):
            self.reused += 1
        else:
            photo = read()
            where = f"frame {len(source.done)} of {source.path}" if source.is_video else source.path
            found = self.predictor.find(photo, self.threshold, where)
            overlay = Overlay(photo, min(max(photo.shape[:2]), LONGEST_JPEG))
            result = annotate(found, overlay, self.predictor.classes)
            save_picture(overlay.draw(), stem.with_suffix(".jpg"))
            if found.panoptic is not None:
                ids = segment_id_image(found.panoptic[0].cpu().numpy())
                save_picture(ids, stem.with_suffix(".png"))
            entry = {
                "size": dict(zip(("height", "width"), photo.shape[:2], strict=True)),
                "instances.json": result.instances,
                "panoptic.json": result.segments,
                "semantic.json": result.regions,
            }
            write_json(stem.with_suffix(".json"), entry, indent=None)
        source.done.append(stem.name)

    def publish(self) -> int:
        """Write the folder's files, and return the number of instances."""
        self._check()
        images, annotations, number = [], defaultdict[str, list[Any]](list), 0
        for source in self.sources:
            self._publish_pictures(source)
            for frame, stem in enumerate(source.done):
                entry = json.loads((self.staging / f"{stem}.json").read_bytes())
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
            self._clear()
        return len(annotations["instances.json"])

    def _publish_pictures(self, source: Source) -> None:
        drawn = [self.staging / f"{stem}.jpg" for stem in source.done]
        if drawn:
            with self.out.replacing(source.overlay) as scratch:
                if source.is_video:
                    videos.write_video(scratch, drawn, source.rate)
                else:
                    shutil.copyfile(drawn[0], scratch)
        for frame, picture in enumerate(drawn if "panoptic.json" in self.files else []):
            with self.out.replacing(f"panoptic/{source.id_image(frame)}") as scratch:
                shutil.copyfile(picture.with_suffix(".png"), scratch)

    def _clear(self) -> None:
        for path in self.staging.iterdir():
            if _STAGED.fullmatch(path.name):
                path.unlink()
        with suppress(OSError):  # it holds someone else's files too
            self.staging.rmdir()
