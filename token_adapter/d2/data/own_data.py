"""Registering the dataset that `DATASETS.TEST_FILES` or `DATASETS.TRAIN_FILES` names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from token_adapter.d2.data.coco_format import CocoFiles, register_coco_format
from token_adapter.d2.data.coco_labels import read_coco_json
from token_adapter.errors import InputError


def register_own_dataset(split: str, settings: Mapping[str, str]) -> str:
    """Register the files, and return the dataset's name."""
    node = f"DATASETS.{split}_FILES"
    paths = {key.lower(): Path(value).expanduser() for key, value in settings.items() if value}
    labels = paths.get("panoptic") or paths.get("instances")
    if "images" not in paths or labels is None:
        raise InputError(f"{node} needs IMAGES, and INSTANCES or PANOPTIC")
    for key, path in paths.items():
        if not path.exists():
            raise InputError(f"{node}.{key.upper()}: {path} does not exist")
    if "panoptic" in paths:
        paths.setdefault("panoptic_masks", labels.with_suffix(""))
    name = f"{labels.stem}_{split.lower()}"
    register_coco_format(name, CocoFiles(**paths), read_coco_json(labels)["categories"])
    return name
