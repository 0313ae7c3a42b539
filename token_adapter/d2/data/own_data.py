"""Registering what `DATASETS.TEST_FILES` or `TRAIN_FILES` names, and the sample scenes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from detectron2.data import DatasetCatalog, MetadataCatalog

from token_adapter.d2.data.coco_format import CocoFiles, register_anew, register_coco_format
from token_adapter.d2.data.coco_json import read_categories
from token_adapter.errors import InputError
from token_adapter.sample.dataset import CATEGORIES, SPLITS, ensure_split, split_folder


def register_own_dataset(
    split: str, settings: Mapping[str, str], *, order: str = "things_first"
) -> str:
    """Register the files, and return the dataset's name. Only their categories are read now.

    A fault in the training files waits until they are needed, which only training does.
    """
    node = f"DATASETS.{split}_FILES"
    paths = {key.lower(): Path(value).expanduser() for key, value in settings.items() if value}
    labels = paths.get("panoptic") or paths.get("instances")
    if "images" not in paths or labels is None:
        raise InputError(f"{node} needs IMAGES, and INSTANCES or PANOPTIC")
    origin = order, {key: path.absolute() for key, path in paths.items()}
    name = _free_name(f"{labels.stem}_{split.lower()}", origin)
    try:
        for key, path in paths.items():
            if not path.exists() and (split == "TEST" or path == labels):
                raise InputError(f"{node}.{key.upper()}: {path} does not exist")
        if "panoptic" in paths:
            paths.setdefault("panoptic_masks", labels.with_suffix(""))
        register_coco_format(name, CocoFiles(**paths), read_categories(labels), order=order)
    except InputError as error:
        if split == "TEST":
            raise
        register_anew(name, partial(_refuse, str(error))).set(fault=str(error))
    MetadataCatalog.get(name).set(origin=origin)
    return name


def _free_name(stem: str, origin: Any) -> str:
    """Another config in this process may have other files of the same name."""
    names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
    return next(
        name
        for name in names
        if name not in DatasetCatalog or MetadataCatalog.get(name).get("origin") == origin
    )


def _refuse(message: str) -> NoReturn:
    raise InputError(message)


def scene_files(folder: Path) -> CocoFiles:
    names = "images", "instances.json", "panoptic.json", "panoptic"
    return CocoFiles(*(folder / name for name in names))


def register_sample() -> None:
    for split in SPLITS:
        files, generate = scene_files(split_folder(split)), partial(ensure_split, split)
        register_coco_format(f"token_adapter_sample_{split}", files, CATEGORIES, generate)
