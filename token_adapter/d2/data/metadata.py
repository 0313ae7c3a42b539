"""A dataset's classes, from each of the ways in which Detectron2's metadata lists them.

`thing_classes` and `stuff_classes` may each hold its own kind or all classes. Things and stuff
may share one run of numbers, or each start from 0. Names or ids may be left to the label file.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from detectron2.data import MetadataCatalog

from token_adapter.d2.data.classes import (
    Category,
    Classes,
    match_classes,
    plain_name,
    sorted_classes,
)
from token_adapter.d2.data.coco_json import read_categories
from token_adapter.d2.data.lvis import frequencies
from token_adapter.errors import InputError

IGNORED = -1  # the class of unlabelled pixels
_INSTANCE_TYPES = "coco", "lvis", "cityscapes_instance"
_SEMANTIC_TYPES = "sem_seg", "cityscapes_sem_seg"


class Numbering(NamedTuple):
    classes: Classes  # empty if the dataset names none
    thing_indices: dict[int, int]  # into `classes`, by the number that a record gives a thing
    stuff_indices: dict[int, int]  # the same for stuff, and for the pixels of label images
    is_ordered: bool  # whether a model that was trained on it must have this order


def dataset_classes(name: str) -> Classes:
    return read_numbering(name).classes


def is_lvis(name: str) -> bool:
    metadata = MetadataCatalog.get(name)
    if metadata.get("origin") and metadata.get("json_file"):  # DATASETS.TEST_FILES
        return bool(frequencies(read_categories(metadata.json_file)))
    return metadata.get("evaluator_type") == "lvis"


def read_numbering(name: str) -> Numbering:
    metadata = MetadataCatalog.get(name)
    evaluator = metadata.get("evaluator_type")
    things = _numbered(metadata, "thing")
    stuff = {} if evaluator in _INSTANCE_TYPES else _numbered(metadata, "stuff")
    if not things and not stuff:
        return _numbering_of_file(metadata)
    if evaluator not in _SEMANTIC_TYPES and things and stuff.get(0, {}).get("name") == "things":
        del stuff[0]  # the separated form's one label for the pixels of all things

    has_ids = all(category["id"] is not None for category in (*things.values(), *stuff.values()))
    identity = (lambda category: category["id"]) if has_ids else plain_name
    things_by_identity = {identity(category): category for category in things.values()}
    pure_stuff = {n: c for n, c in stuff.items() if identity(c) not in things_by_identity}
    stuff = {n: things_by_identity.get(identity(c), c) for n, c in stuff.items()}
    is_ordered = not metadata.get("origin")  # DATASETS.TRAIN_FILES only lists categories
    if evaluator in _SEMANTIC_TYPES or len(stuff) == len(things) + len(pure_stuff):
        classes = list(stuff.values())
    elif things.keys().isdisjoint(pure_stuff):
        classes = [category for _, category in sorted((things | pure_stuff).items())]
    else:
        classes, is_ordered = [*things.values(), *pure_stuff.values()], False
    if not has_ids:
        _add_ids(classes, metadata)

    indices = {id(category): index for index, category in enumerate(classes)}
    thing_indices = {n: indices[id(c)] for n, c in things.items() if id(c) in indices}
    stuff_indices = {n: indices[id(c)] for n, c in stuff.items()}
    return Numbering(classes, thing_indices, stuff_indices, is_ordered)


def _numbered(metadata: Any, kind: str) -> dict[int, Category]:
    """Return the classes of one kind, `thing` or `stuff`, by their contiguous numbers."""
    names = metadata.get(f"{kind}_classes") or []
    numbers_by_id = metadata.get(f"{kind}_dataset_id_to_contiguous_id") or {}
    ids = {number: category_id for category_id, number in numbers_by_id.items()}
    numbers = sorted(ids) or range(len(names))
    try:
        if ids and not names and (path := _label_file(metadata)):
            names_by_id = {category["id"]: category["name"] for category in read_categories(path)}
            names = [names_by_id[ids[number]] for number in numbers]
        elif names and len(names) != len(numbers):
            names = [names[number] for number in numbers]
    except LookupError as error:
        raise InputError(
            f"the dataset {metadata.name} has no name in {kind}_classes for some entries of "
            f"{kind}_dataset_id_to_contiguous_id"
        ) from error
    return {
        number: {"id": ids.get(number), "name": str(name), "isthing": int(kind == "thing")}
        for number, name in zip(numbers, names, strict=False)
    }


def _label_file(metadata: Any) -> str | None:
    return metadata.get("panoptic_json") or metadata.get("json_file")


def _numbering_of_file(metadata: Any) -> Numbering:
    """Detectron2 numbers an instance file's classes by id, and has no rule for a panoptic file."""
    path, is_panoptic = _label_file(metadata), bool(metadata.get("panoptic_json"))
    classes = sorted_classes(read_categories(path), "id") if path else []
    if not is_panoptic:
        classes = [{**category, "isthing": 1} for category in classes]
    indices = {index: index for index in range(len(classes))}
    return Numbering(classes, indices, indices, is_ordered=not is_panoptic)


def _add_ids(classes: Classes, metadata: Any) -> None:
    """Take the label file's ids. Without a file, a class's index is its id."""
    path = _label_file(metadata)
    in_file = sorted_classes(read_categories(path), "id") if path and Path(path).is_file() else []
    matches = match_classes(classes, in_file)
    if metadata.get("evaluator_type") == "lvis" and len(matches) < len(in_file) == len(classes):
        matches = {index: index for index in range(len(classes))}  # Detectron2 renames LVIS's
    for index, category in enumerate(classes):
        if index in matches:
            category["id"] = in_file[matches[index]]["id"]
            if metadata.get("panoptic_json"):
                category["isthing"] &= in_file[matches[index]]["isthing"]
        elif category["id"] is None:
            category["id"] = category["name"] if in_file else index
