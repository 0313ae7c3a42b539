"""ADE20K, Pascal-Context and Cityscapes, read from their usual folders with no preparation."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from detectron2.data.datasets.builtin_meta import ADE20K_SEM_SEG_CATEGORIES, CITYSCAPES_CATEGORIES

from token_adapter.d2.data.coco_format import register_anew
from token_adapter.d2.data.coco_json import Record

IGNORE = 255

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
    _register_ade20k(root / "ADEChallengeData2016")
    _register_pascal_context(root / "VOCdevkit/VOC2010")
    _register_cityscapes(root / "cityscapes")


def _register_ade20k(root: Path) -> None:
    images, labels = root / "images/validation", root / "annotations/validation"
    classes = {0: IGNORE} | {value + 1: value for value in range(len(ADE20K_SEM_SEG_CATEGORIES))}

    def load() -> Iterable[Record]:
        for image in sorted(images.glob("*.jpg")):
            yield _record(image, labels / f"{image.stem}.png", classes)

    _register("ade20k", ADE20K_SEM_SEG_CATEGORIES, images, labels, load)


def _register_pascal_context(root: Path) -> None:
    images, labels = root / "JPEGImages", root / "SegmentationClassContext"

    def load() -> Iterable[Record]:
        for name in (root / "ImageSets/SegmentationContext/val.txt").read_text("utf-8-sig").split():
            yield _record(images / f"{name}.jpg", labels / f"{name}.png")

    _register("pascal_context", PASCAL_CONTEXT_CLASSES.split(), images, labels, load)


def _register_cityscapes(root: Path) -> None:
    images, labels = root / "leftImg8bit/val", root / "gtFine/val"
    classes = dict.fromkeys(CITYSCAPES_RAW_IDS, IGNORE)
    classes |= {category["id"]: category["trainId"] for category in CITYSCAPES_CATEGORIES}

    def load() -> Iterable[Record]:
        for image in sorted(images.glob("*/*_leftImg8bit.png")):
            stem = labels / image.parent.name / image.name.removesuffix("_leftImg8bit.png")
            converted = Path(f"{stem}_gtFine_labelTrainIds.png")
            # The download has only the raw ids; a script of the dataset's adds the converted ones.
            if converted.exists():
                yield _record(image, converted)
            else:
                yield _record(image, Path(f"{stem}_gtFine_labelIds.png"), classes)

    _register("cityscapes", [c["name"] for c in CITYSCAPES_CATEGORIES], images, labels, load)


def _record(image: Path, labels: Path, classes: dict[int, int] | None = None) -> Record:
    """`classes` maps the stored values to classes, where they are not the classes themselves."""
    return {"file_name": str(image), "sem_seg_file_name": str(labels), "label_classes": classes}


def _register(
    name: str,
    classes: Sequence[str],
    images: Path,
    labels: Path,
    load: Callable[[], Iterable[Record]],
) -> None:
    register_anew(f"token_adapter_{name}_val", lambda: list(load())).set(
        stuff_classes=list(classes),
        image_root=str(images),
        sem_seg_root=str(labels),
        ignore_label=IGNORE,
    )
