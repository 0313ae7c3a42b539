"""A model's classes, in the order of its outputs. That order is known, or the model is refused."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from token_adapter.d2.checkpoint.locating import recorded_classes
from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import Category, Classes, plain_name, sorted_classes
from token_adapter.d2.data.coco_json import naming, read_category
from token_adapter.d2.data.datasets import read_dataset
from token_adapter.d2.data.metadata import dataset_classes, read_numbering
from token_adapter.d2.modeling.meta_arch import predicted_tasks
from token_adapter.errors import InputError

UNUSED = "..."  # ends a MODEL.CLASSES that names only the model's first outputs
MAX_OFFERED = 150  # classes that a message spells out


class ModelClasses(NamedTuple):
    categories: Classes
    origin: str  # what gave their names and order; empty where they are only numbered

    @property
    def names(self) -> list[str]:
        return [category["name"] for category in self.categories]

    @property
    def things(self) -> frozenset[int]:
        return frozenset(i for i, category in enumerate(self.categories) if category["isthing"])


def model_classes(cfg: CfgNode) -> ModelClasses:
    """Take them from MODEL.CLASSES, the checkpoint, the training set or else the test set."""
    tasks, count = predicted_tasks(cfg), cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
    if {*tasks} <= {"detection", "prompted"}:
        return _vocabulary(cfg)
    if cfg.MODEL.CLASSES:
        return ModelClasses(_listed(cfg.MODEL.CLASSES, count), "MODEL.CLASSES")
    if len(recorded := recorded_classes(cfg.MODEL.WEIGHTS)) == count:
        return ModelClasses(recorded, "the checkpoint")
    if len(_training_classes(cfg)) == count:
        name = cfg.DATASETS.TRAIN[0]
        return ModelClasses(ordered_classes(cfg, name), f"the training set {name}")
    for name in cfg.DATASETS.TEST:
        if len(_named_classes(name)) == count:
            return ModelClasses(ordered_classes(cfg, name), f"the test set {name}")
    if "panoptic" in tasks:  # it cannot run without knowing its things
        for name in (*cfg.DATASETS.TEST, *cfg.DATASETS.TRAIN):
            require_class_count(cfg, name)
        raise InputError(
            "a panoptic model needs to know its things, but no registered dataset of the config "
            "names its classes: set MODEL.CLASSES or DATASETS.TRAIN_FILES"
        )
    return ModelClasses(with_unnamed([], count), "")


def untrained_classes(cfg: CfgNode) -> ModelClasses:
    """Return the classes of a model with random weights, for which any order is right."""
    return model_classes(with_overrides(cfg, {"MODEL.WEIGHTS": ""}))


def class_names(cfg: CfgNode) -> list[str]:
    """A bare backbone has none."""
    return model_classes(cfg).names if cfg.MODEL.WEIGHTS else []


def renamed_classes(cfg: CfgNode, classes: Classes) -> Classes:
    """Return a dataset's classes under the names that DATASETS.CLASS_MAP gives them."""
    names = {plain_name({"name": old}): new for old, new in cfg.DATASETS.CLASS_MAP}
    return [{**c, "name": names.get(plain_name(c), c["name"])} for c in classes]


def ordered_classes(cfg: CfgNode, name: str) -> Classes:
    """Return the classes of a model that was trained on the dataset."""
    numbering, order = read_numbering(name), cfg.DATASETS.CLASS_ORDER
    classes = renamed_classes(cfg, numbering.classes)
    if numbering.is_ordered:
        return classes
    by_id = sorted_classes(classes, "id")
    if cfg.MODEL.WEIGHTS and not order and by_id != sorted_classes(classes, "things_first"):
        raise InputError(
            f"the checkpoint does not name its classes, and {name} has stuff ids before thing "
            "ids, so their order is unknown. Add `DATASETS.CLASS_ORDER id` if the model numbers "
            "them by id, as the original's datasets do, or `DATASETS.CLASS_ORDER things_first`"
        )
    return sorted_classes(classes, order)


def with_unnamed(classes: Classes, count: int) -> Classes:
    """Add numbered classes for the outputs that nothing names."""
    first_id = max((c["id"] for c in classes if isinstance(c["id"], int)), default=-1) + 1
    return classes + [
        {"id": category_id, "name": f"class {index}", "isthing": int(not classes)}
        for category_id, index in enumerate(range(len(classes), count), start=first_id)
    ]


def require_class_count(cfg: CfgNode, name: str) -> None:
    count, classes = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, dataset_classes(name)
    if classes and len(classes) != count:
        advice = f"Set that, or list the model's {count} in MODEL.CLASSES"
        if len(classes) < count:
            advice += f". If they are its first outputs, {_offer([*classes, UNUSED])}"
        raise InputError(
            f"the model has {count} classes (MODEL.SEM_SEG_HEAD.NUM_CLASSES), but the dataset "
            f"{name} has {len(classes)}. {advice}"
        )


def _training_classes(cfg: CfgNode) -> Classes:
    """A test set may number its classes otherwise, so it stands in for no absent training set."""
    if not cfg.DATASETS.TRAIN:
        return []
    name = cfg.DATASETS.TRAIN[0]
    try:
        if not _named_classes(name) and name not in DatasetCatalog and _test_classes(cfg):
            raise InputError(f"no dataset is registered as {name!r}")
        return _named_classes(name)
    except InputError as error:
        if not cfg.MODEL.WEIGHTS:
            return []
        offered = renamed_classes(cfg, _test_classes(cfg))
        advice = f"If it is the test set's, {_offer(offered)}" if offered else "Set MODEL.CLASSES"
        raise InputError(
            f"{error}, so the order of the model's classes is unknown. {advice}"
        ) from error


def _test_classes(cfg: CfgNode) -> Classes:
    with suppress(InputError, IndexError):
        return _named_classes(cfg.DATASETS.TEST[0])
    return []


def _named_classes(name: str) -> Classes:
    if not dataset_classes(name) and name in DatasetCatalog:
        read_dataset(name)  # Detectron2's loaders fill in the metadata as they run
    return dataset_classes(name)


def _offer(entries: list[Any]) -> str:
    if len(entries) > MAX_OFFERED:
        return "copy its categories into MODEL.CLASSES"
    return f"add: MODEL.CLASSES {shlex.quote(json.dumps(entries, ensure_ascii=False))}"


def _vocabulary(cfg: CfgNode) -> ModelClasses:
    """A model that is asked for classes, or prompted with objects, takes any."""
    if cfg.MODEL.CLASSES:
        return ModelClasses(_listed(cfg.MODEL.CLASSES), "MODEL.CLASSES")
    for name in (*cfg.DATASETS.TEST, *cfg.DATASETS.TRAIN[:1]):
        if things := [category for category in _named_classes(name) if category["isthing"]]:
            return ModelClasses(renamed_classes(cfg, things), f"the dataset {name}")
    if "detection" in predicted_tasks(cfg):
        raise InputError("name what to find, as in MODEL.CLASSES '[cat, dog]'")
    return ModelClasses([{"id": 1, "name": "object", "isthing": 1}], "")


def _listed(entries: list[Any], count: int | None = None) -> Classes:
    if count and entries[-1] == UNUSED and len(entries) <= count:
        return with_unnamed(_listed(entries[:-1]), count)
    if count not in (None, len(entries)):
        raise InputError(
            f"MODEL.CLASSES has {len(entries)} entries, but NUM_CLASSES is {count}. If the "
            f"model's last outputs are unused, end the list with {UNUSED}"
        )
    return [_category(entry, index + 1) for index, entry in enumerate(entries)]


def _category(entry: Any, default_id: int) -> Category:
    fields = {"id": default_id, **(entry if isinstance(entry, Mapping) else {"name": entry})}
    with naming("MODEL.CLASSES", f"the entry {entry!r:.80}"):
        if fields.keys() - {"id", "name", "isthing", "frequency"}:
            raise ValueError("has other keys than name, id and isthing")
        return read_category(fields)
