"""A model's classes, and a dataset's labels in the model's numbering."""

from __future__ import annotations

import json
import logging
import shlex
from collections import Counter
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from token_adapter.d2.checkpoint.files import recorded_classes
from token_adapter.d2.data.coco_json import Record, id_order
from token_adapter.d2.data.foreign import name_classes
from token_adapter.d2.data.lvis import is_federated
from token_adapter.d2.data.matching import match_classes, refuse_unmatched, renumbered, used_classes
from token_adapter.d2.modeling.classes import (
    Classes,
    configured_classes,
    dataset_classes,
    has_fixed_classes,
    mapped_classes,
    named_classes,
)
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)


class Labelled(NamedTuple):
    records: list[Record]  # a `category_id` is a place in `classes`
    classes: Classes  # the model's, as the dataset has them; one that it lacks has the id None
    ignore: int  # the value of unlabelled pixels


def with_known_classes(cfg: CfgNode) -> CfgNode:
    """Return the config with MODEL.CLASSES from its checkpoint, if training recorded them."""
    if not cfg.MODEL.CLASSES and has_fixed_classes(cfg):
        recorded = recorded_classes(cfg.MODEL.WEIGHTS)
        if len(recorded) == cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES:
            cfg = cfg.clone()
            cfg.MODEL.CLASSES = recorded
    for name in () if cfg.MODEL.CLASSES else (*cfg.DATASETS.TRAIN[:1], *cfg.DATASETS.TEST):
        name_classes(name)
    return cfg


def model_classes(cfg: CfgNode) -> Classes:
    """Return the id, name and `isthing` of each class that the model predicts."""
    if fault := _training_fault(cfg := with_known_classes(cfg)):
        logger.warning(
            "%s. The model's classes are taken to be in the test set's order: "
            "MODEL.CLASSES can name them",
            fault,
        )
    return configured_classes(cfg)


def class_names(cfg: CfgNode) -> list[str]:
    """A bare backbone has none."""
    return [category["name"] for category in model_classes(cfg)] if cfg.MODEL.WEIGHTS else []


def _training_fault(cfg: CfgNode) -> str | None:
    """Say why the training set, which was to name the model's classes, cannot be read."""
    if has_fixed_classes(cfg) and not cfg.MODEL.CLASSES and cfg.DATASETS.TRAIN:
        return MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).get("fault")
    return None


def in_model_order(cfg: CfgNode, name: str, records: list[Record]) -> Labelled:
    """Match the dataset's classes to the model's. `cfg` has been through `with_known_classes`."""
    tasks, given = {*architecture(cfg).tasks(cfg)}, mapped_classes(cfg, name)
    if given and (fault := _training_fault(cfg)):
        names = shlex.quote(json.dumps([one["name"] for one in given], ensure_ascii=False))
        raise InputError(
            f"{fault}, so the order of the model's classes is unknown. If it is the test set's, "
            f"add: MODEL.CLASSES {names}"
        )
    named, known = named_classes(cfg), configured_classes(cfg)
    if not tasks & {"panoptic", "semantic"} and all("annotations" in r for r in records):
        of_pixels = {"segments_info", "pan_seg_file_name", "sem_seg_file_name"}
        records = [{k: v for k, v in r.items() if k not in of_pixels} for r in records]
    used = used_classes(records, len(given or known))
    if not given:  # nothing names them, so the numbers are the model's
        given = known
        if max(used, default=0) >= len(known):
            raise InputError(f"the model has {len(known)} classes, but {name} uses {max(used)}")
    elif tasks == {"prompted"}:
        known = known if known == [c for c in given if c["isthing"]] else given
    elif not named:
        require_class_count(cfg, name)
        known = given
    elif named == given and not (cfg.MODEL.CLASSES or cfg.DATASETS.TRAIN_FILES.IMAGES):
        _warn_of_two_orders(name, given)
    places = _matched(cfg, name, given, known, used)

    classes = [{**category, "id": None} for category in known]
    for own, place in sorted(places.items(), key=lambda pair: pair[0] in used):
        classes[place] = given[own]
    if is_federated(records):
        _add_frequencies(classes, name)
    ignore = max(255, len(known))
    stored = MetadataCatalog.get(name).get("ignore_label", 255)
    return Labelled(renumbered(records, places, stored, ignore), classes, ignore)


def _matched(
    cfg: CfgNode, name: str, given: Classes, known: Classes, used: set[int]
) -> dict[int, int]:
    """Every class that has labels must match. Without labels, all of one side or the other."""
    places = match_classes(given, known)
    free = [known[place] for place in sorted({*range(len(known))} - {*places.values()})]
    needed = used or (range(len(given)) if free else ())
    if lost := [index for index in sorted(needed) if index not in places]:
        stored = dataset_classes(name)
        names = [stored[index]["name"] for index in lost]
        refuse_unmatched(f"the dataset {name}", names, free, dict(cfg.DATASETS.CLASS_MAP))
    for place, count in Counter(places[index] for index in used).items():
        if count > 1:
            merged = known[place]["name"]
            logger.warning("%s has several classes named %r, which count as one", name, merged)
    return places


def _add_frequencies(classes: Classes, name: str) -> None:
    known = MetadataCatalog.get(name).get("frequencies", {})
    for place, category in enumerate(classes):
        if category["id"] in known:
            classes[place] = {**category, "frequency": known[category["id"]]}


def _warn_of_two_orders(name: str, classes: Classes) -> None:
    ids = [category["id"] for category in classes]
    if MetadataCatalog.get(name).get("origin") and ids != sorted(ids, key=id_order):
        logger.warning(
            "the model is taken to number things before stuff, unlike the ids of %s. For a model "
            "that the original trained on ADE20K or Cityscapes, set DATASETS.CLASS_ORDER id",
            name,
        )


def require_class_count(cfg: CfgNode, name: str) -> None:
    predicted, listed = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, len(dataset_classes(name))
    if listed and predicted != listed:
        raise InputError(
            f"the model has {predicted} classes (MODEL.SEM_SEG_HEAD.NUM_CLASSES), "
            f"but the dataset {name} has {listed}"
        )
