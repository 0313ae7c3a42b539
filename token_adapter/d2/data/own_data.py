"""Registering what `DATASETS.TEST_FILES` or `TRAIN_FILES` names, and the sample scenes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.data.classes import CLASS_ORDERS
from token_adapter.d2.data.coco_format import CocoFiles, register_coco_format
from token_adapter.d2.data.coco_json import read_categories
from token_adapter.errors import InputError
from token_adapter.sample.dataset import CATEGORIES, SPLITS, ensure_split, split_folder

# The official configs' datasets, and those that read the same labels with no preparation.
_UNPREPARED = {
    **{
        f"coco_2017_{split}_panoptic_{form}": f"coco_2017_{split}_panoptic"
        for split in ("train", "val")
        for form in ("with_sem_seg", "separated")
    },
    "ade20k_sem_seg_val": "token_adapter_ade20k_val",
    "cityscapes_fine_sem_seg_val": "token_adapter_cityscapes_val",
}


def register_config_datasets(cfg: CfgNode) -> None:
    """Make DATASETS.TRAIN and DATASETS.TEST name the datasets that will be read."""
    if order := cfg.DATASETS.CLASS_ORDER:
        require_choice(cfg, "DATASETS.CLASS_ORDER", CLASS_ORDERS)
    for split in ("TRAIN", "TEST"):
        names = [_UNPREPARED.get(str(name), str(name)) for name in cfg.DATASETS[split]]
        if any((files := cfg.DATASETS[f"{split}_FILES"]).values()):
            names = [_register_files(split, files, order)]
        # A training set that is named twice is drawn from twice as often.
        cfg.DATASETS[split] = tuple(dict.fromkeys(names) if split == "TEST" else names)


def _register_files(split: str, files: Mapping[str, str], order: str) -> str:
    """Return the dataset's name. Only its categories are read now."""
    node = f"DATASETS.{split}_FILES"
    paths = {key.lower(): Path(value).expanduser() for key, value in files.items() if value}
    labels = paths.get("panoptic") or paths.get("instances")
    if "images" not in paths or labels is None:
        raise InputError(f"{node} needs IMAGES, and INSTANCES or PANOPTIC")
    if "panoptic_masks" in paths and "panoptic" not in paths:
        raise InputError(
            f"{node}.PANOPTIC_MASKS needs PANOPTIC, the file that lists their segments"
        )
    origin = order, {key: path.absolute() for key, path in paths.items()}
    name = _free_name(f"{labels.stem}_{split.lower()}", origin)
    if "panoptic" in paths:
        paths.setdefault("panoptic_masks", labels.with_suffix(""))
    try:
        categories = read_categories(labels)
    except InputError:
        if split == "TEST":
            raise
        categories = []  # whoever needs them reads the file again
    register_coco_format(name, CocoFiles(**paths), categories, order=order)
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


def scene_files(folder: Path) -> CocoFiles:
    names = "images", "instances.json", "panoptic.json", "panoptic"
    return CocoFiles(*(folder / name for name in names))


def register_sample() -> None:
    for split in SPLITS:
        files, generate = scene_files(split_folder(split)), partial(ensure_split, split)
        register_coco_format(f"token_adapter_sample_{split}", files, CATEGORIES, generate)
