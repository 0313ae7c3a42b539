"""The records that training draws from, checked whole before the first step."""

from __future__ import annotations

import logging

from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler, TrainingSampler
from torch.utils.data import Sampler

from token_adapter.d2.checkpoint.files import read_checkpoint
from token_adapter.d2.checkpoint.locating import locate, recorded_classes
from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import Classes, plain_name
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import check_files, load_records, require_masks
from token_adapter.d2.data.metadata import read_numbering
from token_adapter.d2.modeling.classes import (
    ModelClasses,
    model_classes,
    ordered_classes,
    require_class_count,
    with_unnamed,
)
from token_adapter.d2.modeling.labels import in_model_order
from token_adapter.d2.modeling.meta_arch import predicted_tasks
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)

SAMPLERS = "TrainingSampler", "RepeatFactorTrainingSampler"
DECODED_FIRST = 5000  # label images; all of COCO's would hold up the start for many minutes


def training_records(cfg: CfgNode, checkpoint: str) -> tuple[list[Record], Classes]:
    """Return the records and their classes, for a run that starts from `checkpoint`."""
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty: name a dataset, or set DATASETS.TRAIN_FILES")
    instances = predicted_tasks(cfg) == ["instance"]  # then a panoptic set gives its instance file
    datasets = [(name, load_records(name, instances=instances)) for name in cfg.DATASETS.TRAIN]
    model = _classes_to_train(cfg, checkpoint)
    classes, records = model.categories, []
    for name, unmatched in datasets:
        dataset, dataset_classes = in_model_order(cfg, model, name, unmatched)
        require_masks(dataset, name)
        check_files(dataset, name, DECODED_FIRST)
        records += dataset
        if name == cfg.DATASETS.TRAIN[0]:  # its ids are the model's from now on
            pairs = zip(dataset_classes, classes, strict=True)
            classes = [old if new["id"] is None else new for new, old in pairs]
    nonempty = [record for record in records if _has_targets(record)]
    if not nonempty:
        raise InputError("DATASETS.TRAIN has no images with labels")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS and len(nonempty) < len(records):
        empty = len(records) - len(nonempty)
        logger.warning("%d images without objects are left out: FILTER_EMPTY_ANNOTATIONS", empty)
        return nonempty, classes
    return records, classes


def build_sampler(cfg: CfgNode, records: list[Record]) -> Sampler[int]:
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        return TrainingSampler(len(records))
    labels = [{"annotations": r.get("annotations", r.get("segments_info", []))} for r in records]
    sampler, threshold = RepeatFactorTrainingSampler, cfg.DATALOADER.REPEAT_THRESHOLD
    return sampler(sampler.repeat_factors_from_category_frequency(labels, threshold))


def _classes_to_train(cfg: CfgNode, checkpoint: str) -> ModelClasses:
    """They are the first training set's, in the checkpoint's order if that has the same ones."""
    name, count = cfg.DATASETS.TRAIN[0], cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
    cfg = with_overrides(cfg, {"MODEL.WEIGHTS": "", "DATASETS.TEST": ()})
    numbering = read_numbering(name)
    if cfg.MODEL.CLASSES or not numbering.classes:
        return model_classes(cfg)
    if len(numbering.classes) > count:  # as in the original, further outputs stay unused
        require_class_count(cfg, name)
    recorded = recorded_classes(checkpoint)
    if checkpoint and not recorded and not numbering.is_ordered and _has_outputs(checkpoint, count):
        cfg.MODEL.WEIGHTS = checkpoint  # its class layers are kept, so their order matters
    classes = with_unnamed(ordered_classes(cfg, name), count)
    if sorted(map(plain_name, recorded)) == sorted(map(plain_name, classes)):
        return ModelClasses(recorded, "the checkpoint")
    return ModelClasses(classes, f"the training set {name}")


def _has_outputs(checkpoint: str, count: int) -> bool:
    weights = read_checkpoint(locate(checkpoint))["model"]
    return any(key.endswith("class_embed.bias") and len(weights[key]) == count for key in weights)


def _has_targets(record: Record) -> bool:
    labels = record.get("segments_info") or record.get("annotations", [])
    return "sem_seg_file_name" in record or any(not label.get("iscrowd") for label in labels)
