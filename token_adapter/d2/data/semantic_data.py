"""ADE20K, Pascal-Context and Cityscapes, read from their usual folders with no preparation."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from detectron2.data.datasets.builtin_meta import ADE20K_SEM_SEG_CATEGORIES, CITYSCAPES_CATEGORIES

from token_adapter.d2.data.coco_format import register_anew
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.metadata import IGNORED

# As the usual converters number them: background, then in alphabetical order.
PASCAL_CONTEXT_CLASSES = """
    background aeroplane bag bed bedclothes bench bicycle bird boat book bottle building bus
    cabinet car cat ceiling chair cloth computer cow cup curtain dog door fence floor flower food
    grass ground horse keyboard light motorbike mountain mouse person plate platform pottedplant
    road rock sheep shelves sidewalk sign sky snow sofa table track train tree truck tvmonitor wall
    water window wood
"""
CITYSCAPES_RAW_IDS = range(34)


def register_semantic_datasets(root: Path | None = None) -> None:
    """Register `token_adapter_{ade20k,pascal_context,cityscapes}_val` below `root`."""
    root = root or Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()
    ade, voc, city = root / "ADEChallengeData2016", root / "VOCdevkit/VOC2010", root / "cityscapes"
    folders = ade / "images/validation", ade / "annotations/validation"
    _register("ade20k", _ade20k, ADE20K_SEM_SEG_CATEGORIES, *folders)
    folders = voc / "JPEGImages", voc / "SegmentationClassContext"
    _register("pascal_context", _pascal_context, PASCAL_CONTEXT_CLASSES.split(), *folders)
    folders = city / "leftImg8bit/val", city / "gtFine/val"
    _register("cityscapes", _cityscapes, [c["name"] for c in CITYSCAPES_CATEGORIES], *folders)


def _register(
    name: str, load: Callable[..., list[Record]], classes: list[str], images: Path, labels: Path
) -> None:
    register_anew(f"token_adapter_{name}_val", partial(load, images, labels)).set(
        stuff_classes=classes, image_root=str(images), sem_seg_root=str(labels), ignore_label=255
    )


def _ade20k(images: Path, labels: Path) -> list[Record]:
    classes = {0: IGNORED} | {index + 1: index for index in range(len(ADE20K_SEM_SEG_CATEGORIES))}
    photos = sorted(images.glob("*.jpg"))
    return [_record(photo, labels / f"{photo.stem}.png", classes) for photo in photos]


def _pascal_context(images: Path, labels: Path) -> list[Record]:
    stems = (images.parent / "ImageSets/SegmentationContext/val.txt").read_text("utf-8-sig").split()
    return [_record(images / f"{stem}.jpg", labels / f"{stem}.png") for stem in stems]


def _cityscapes(images: Path, labels: Path) -> list[Record]:
    classes = dict.fromkeys(CITYSCAPES_RAW_IDS, IGNORED)
    classes |= {category["id"]: category["trainId"] for category in CITYSCAPES_CATEGORIES}
    records = []
    for photo in sorted(images.glob("*/*_leftImg8bit.png")):
        stem = labels / photo.parent.name / photo.name.removesuffix("_leftImg8bit.png")
        # The download has only the raw ids; a script of the dataset's adds the converted ones.
        if (converted := Path(f"{stem}_gtFine_labelTrainIds.png")).exists():
            records.append(_record(photo, converted))
        else:
            records.append(_record(photo, Path(f"{stem}_gtFine_labelIds.png"), classes))
    return records


def _record(photo: Path, labels: Path, classes: dict[int, int] | None = None) -> Record:
    """`classes` maps the stored values to classes, where they are not the classes themselves."""
    return {"file_name": str(photo), "sem_seg_file_name": str(labels), "label_classes": classes}
