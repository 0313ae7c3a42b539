"""The records that training draws from, checked whole before the first step."""

from __future__ import annotations

import logging

from detectron2.config import CfgNode

from token_adapter.d2.checkpoint.files import recorded_classes
from token_adapter.d2.data.classes import in_model_order, require_class_count
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import check_files, load_records, require_masks
from token_adapter.d2.modeling.classes import Classes, configured_classes, named_classes, plain_name
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)

DECODED_FIRST = 5000  # label images; all of COCO's would hold up the start for many minutes


def training_records(cfg: CfgNode, start: str) -> tuple[list[Record], Classes]:
    """Return the records, and the classes that they are numbered by.

    These keep the order that they have in the checkpoint `start`, if it recorded the same names.
    """
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty: name a dataset, or set DATASETS.TRAIN_FILES")
    loaded = [(name, load_records(name)) for name in cfg.DATASETS.TRAIN]
    cfg = cfg.clone()
    cfg.DATASETS.TEST = ()
    if not named_classes(cfg):
        require_class_count(cfg, cfg.DATASETS.TRAIN[0])
    classes, recorded = configured_classes(cfg), recorded_classes(start)
    if not cfg.MODEL.CLASSES and _names(recorded) == _names(classes):
        classes = recorded
    cfg.MODEL.CLASSES = classes

    records = []
    for name, own in loaded:
        labelled = in_model_order(cfg, name, own)
        require_masks(labelled.records, name)
        check_files(labelled.records, name, labelled.ignore, DECODED_FIRST)
        records += labelled.records
        if name == cfg.DATASETS.TRAIN[0]:
            pairs = zip(labelled.classes, classes, strict=True)
            classes = [old if new["id"] is None else new for new, old in pairs]
    labelled_ones = [record for record in records if _has_objects(record)]
    if not labelled_ones:
        raise InputError("DATASETS.TRAIN has no images with instance or panoptic labels")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS and len(labelled_ones) < len(records):
        empty = len(records) - len(labelled_ones)
        logger.warning("%d images without objects are left out: FILTER_EMPTY_ANNOTATIONS", empty)
        return labelled_ones, classes
    return records, classes


def _names(classes: Classes) -> list[str]:
    return sorted(map(plain_name, classes))


def _has_objects(record: Record) -> bool:
    labels = record.get("segments_info") or record.get("annotations", [])
    return any(not label.get("iscrowd") for label in labels)
