"""Registers the sample scenes as `token_adapter_sample_train` and `token_adapter_sample_val`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from token_adapter.d2.data.coco_format import CocoFiles, register_coco_format
from token_adapter.sample.dataset import CATEGORIES, SPLITS, ensure_split, split_folder


def scene_files(folder: Path) -> CocoFiles:
    names = "images", "instances.json", "panoptic.json", "panoptic"
    return CocoFiles(*(folder / name for name in names))


def register_sample() -> None:
    for split in SPLITS:
        files, generate = scene_files(split_folder(split)), partial(ensure_split, split)
        register_coco_format(f"token_adapter_sample_{split}", files, CATEGORIES, generate)
