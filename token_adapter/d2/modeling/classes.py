"""The classes of a dataset and of a model: an `id`, a `name` and `isthing` each, in their order."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError

Classes = list[dict[str, Any]]


def plain_name(category: Mapping[str, Any]) -> str:
    """Names that differ only in case or spacing are one name."""
    return " ".join(unicodedata.normalize("NFKC", category["name"]).casefold().split())


def dataset_classes(name: str) -> Classes:
    """Read a dataset's metadata. The list is empty if that names no classes."""
    metadata = MetadataCatalog.get(name)
    stuff = metadata.get("stuff_classes")
    names = stuff or metadata.get("thing_classes") or []
    things = metadata.get("thing_dataset_id_to_contiguous_id", {})
    numbers = metadata.get("stuff_dataset_id_to_contiguous_id", {}) | things
    ids = {index: key for key, index in numbers.items()}
    counted = {*things.values()} if stuff else range(len(names))
    return [
        {"id": ids.get(index, index), "name": str(name), "isthing": int(index in counted)}
        for index, name in enumerate(names)
    ]


def mapped_classes(cfg: CfgNode, name: str) -> Classes:
    """Return a dataset's classes under the names that DATASETS.CLASS_MAP gives them."""
    names = {plain_name({"name": old}): new for old, new in cfg.DATASETS.CLASS_MAP}
    return [{**c, "name": names.get(plain_name(c), c["name"])} for c in dataset_classes(name)]


def has_fixed_classes(cfg: CfgNode) -> bool:
    """A model that is asked for classes, or prompted with objects, takes any."""
    return not {*architecture(cfg).tasks(cfg)} <= {"detection", "prompted"}


def configured_classes(cfg: CfgNode) -> Classes:
    """Return `named_classes`, and numbered ones for those that nothing names."""
    named = named_classes(cfg)
    if not has_fixed_classes(cfg):
        if not named and "detection" in architecture(cfg).tasks(cfg):
            raise InputError("name what to find, as in MODEL.CLASSES '[cat, dog]'")
        return named or [{"id": 1, "name": "object", "isthing": 1}]
    taken = max((c["id"] for c in named if isinstance(c["id"], int)), default=-1) + 1
    return named + [
        {"id": taken + index - len(named), "name": f"class {index}", "isthing": int(not named)}
        for index in range(len(named), cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES)
    ]


def named_classes(cfg: CfgNode) -> Classes:
    """Return MODEL.CLASSES, or else the training set's classes, or else the test set's.

    A set counts if it has as many as the model, or a panoptic model's things, which come first.
    """
    count, is_fixed = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, has_fixed_classes(cfg)
    if listed := [_entry(index, entry) for index, entry in enumerate(cfg.MODEL.CLASSES)]:
        if is_fixed and len(listed) != count:
            raise InputError(f"MODEL.CLASSES has {len(listed)} entries, but NUM_CLASSES is {count}")
        return listed
    trained = [mapped_classes(cfg, name) for name in cfg.DATASETS.TRAIN[:1]]
    tested = [mapped_classes(cfg, name) for name in cfg.DATASETS.TEST]
    if not is_fixed:
        first = next(filter(None, tested + trained), [])
        return [category for category in first if category["isthing"]]
    if tested and len(tested[0]) == count and not cfg.DATASETS.TRAIN_FILES.IMAGES:
        trained = [own for own in trained if len(own) == count]  # or it is the base config's
    is_panoptic = "panoptic" in architecture(cfg).tasks(cfg)
    for own in trained + tested:
        if len(own) == count or (is_panoptic and 0 < len(own) < count and _all_things(own)):
            return own
    return []


def _all_things(classes: Classes) -> bool:
    return all(category["isthing"] for category in classes)


def _entry(index: int, entry: Any) -> dict[str, Any]:
    given = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if not (
        type(given.get("name")) in (str, int)
        and str(given["name"]).strip()
        and {*given} <= {"id", "name", "isthing", "frequency"}
    ):
        raise InputError(f"MODEL.CLASSES needs names, or {{name, id, isthing}}: got {entry!r}")
    name, is_thing = str(given["name"]), given.get("isthing", 1) not in (0, "0")
    return {"id": given.get("id", index + 1), "name": name, "isthing": int(is_thing)}
