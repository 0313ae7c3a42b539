"""Writing scenes in COCO's instance and panoptic formats."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image
from pycocotools import mask as rle

from token_adapter.io.photos import segment_id_image
from token_adapter.io.progress import progress
from token_adapter.io.writing import json_text, replacing
from token_adapter.sample.scenes import CLASSES, THINGS, draw_scene

VERSION = 1  # part of the folder's name: raise it whenever the scenes change
SPLITS = {"train": (0, 2000), "val": (1, 100)}  # seed, scenes
CATEGORIES = [
    {"id": index + 1, "name": name, "isthing": int(name in THINGS)}
    for index, name in enumerate(CLASSES)
]


def split_folder(split: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "token_adapter" / f"sample-v{VERSION}" / split


def ensure_split(split: str) -> Path:
    """Return the split's folder, generating it on first use."""
    folder = split_folder(split)
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # the other processes of a run wait
            if not folder.is_dir():
                with replacing(folder) as scratch:
                    write_scenes(scratch, *SPLITS[split])
    return folder


def write_scenes(folder: Path, seed: int, count: int) -> None:
    """Write images/, panoptic/, instances.json and panoptic.json."""
    for name in ("images", "panoptic"):
        (folder / name).mkdir(parents=True)
    images, panoptic = [], []
    instances: list[dict[str, Any]] = []
    for index in progress(range(count), desc="drawing scenes", unit="scene", leave=False):
        scene, name = draw_scene(np.random.RandomState([seed, index])), f"{index:06}.png"
        Image.fromarray(scene.image).save(folder / "images" / name, compress_level=1)
        segment_id_image(scene.ids).save(folder / "panoptic" / name)
        height, width = scene.ids.shape
        images.append({"id": index, "file_name": name, "height": height, "width": width})
        segments = []
        for segment, category in scene.classes.items():
            mask = rle.encode(np.asfortranarray(scene.ids == segment))
            shape = {"area": int(rle.area(mask)), "bbox": rle.toBbox(mask).tolist(), "iscrowd": 0}
            segments.append({"id": segment, "category_id": category + 1, **shape})
            if category < len(THINGS):
                mask["counts"] = mask["counts"].decode()
                instance = {"id": len(instances) + 1, "image_id": index, "segmentation": mask}
                instances.append({**segments[-1], **instance})
        panoptic.append({"image_id": index, "file_name": name, "segments_info": segments})

    info = {"description": f"Token Adapter's synthetic scenes, version {VERSION}, seed {seed}"}
    for name, labels, categories in (
        ("instances", instances, CATEGORIES[: len(THINGS)]),
        ("panoptic", panoptic, CATEGORIES),
    ):
        contents = {"images": images, "annotations": labels, "categories": categories}
        (folder / f"{name}.json").write_text(json_text({"info": info, **contents}, indent=None))
