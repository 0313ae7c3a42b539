"""A dataset's labels, in the numbering of a model's classes."""

from __future__ import annotations

import json
import logging
import shlex
from collections import Counter
from difflib import get_close_matches
from textwrap import shorten

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from token_adapter.d2.data.classes import Classes, match_classes, plain_name
from token_adapter.d2.data.coco_json import Record, read_categories
from token_adapter.d2.data.lvis import class_lists, frequencies, is_federated
from token_adapter.d2.data.metadata import IGNORED, dataset_classes
from token_adapter.d2.modeling.classes import (
    MAX_OFFERED,
    ModelClasses,
    renamed_classes,
    require_class_count,
)
from token_adapter.d2.modeling.meta_arch import predicted_tasks
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)

_PIXEL_KEYS = {"segments_info", "pan_seg_file_name", "sem_seg_file_name"}


def in_model_order(
    cfg: CfgNode, model: ModelClasses, name: str, records: list[Record]
) -> tuple[list[Record], Classes]:
    """Match the dataset's classes to the model's by name, and renumber its records.

    Also returns the model's classes as the dataset has them. Those that it lacks have the id None.
    """
    tasks, metadata = {*predicted_tasks(cfg)}, MetadataCatalog.get(name)
    source, target = renamed_classes(cfg, dataset_classes(name)), model.categories
    if not tasks & {"panoptic", "semantic"} and all("annotations" in r for r in records):
        records = [{k: v for k, v in r.items() if k not in _PIXEL_KEYS} for r in records]
    if "semantic" in tasks and len(target) == 1 and _PIXEL_KEYS & records[0].keys():
        raise InputError(
            "a semantic model of one class gives it to every pixel, and so scores 100 whatever "
            f"its weights. Label the background of {name} as a class of its own, not as ignored "
            "pixels, or set MODEL.MaskDINO.TEST.SEMANTIC_ON False"
        )
    if metadata.get("evaluator_type") in ("cityscapes_instance", "pascal_voc"):
        logger.warning("the AP of %s follows COCO's rules here, not its own script's", name)
    labelled = _labelled_classes(records, len(source or target))
    if not source:  # nothing names them, so the numbers are the model's
        source = target
        if max(labelled, default=0) >= len(target):
            raise InputError(
                f"the model has {len(target)} classes, but {name} uses {max(labelled)}"
            )
    elif tasks == {"prompted"}:
        if target != [category for category in source if category["isthing"]]:
            target = source
    elif not model.origin:
        require_class_count(cfg, name)
        target = source
    indices = match_classes(source, target)
    # Every class that has labels must match. Without labels, all of one side or the other must.
    free = [target[index] for index in sorted({*range(len(target))} - {*indices.values()})]
    needed = labelled or (range(len(source)) if free else ())
    if unmatched := [index for index in sorted(needed) if index not in indices]:
        raise _unmatched_error(cfg, model, name, unmatched, free)
    for index, count in Counter(indices[index] for index in labelled).items():
        if count > 1:
            merged = target[index]["name"]
            logger.warning("%s has several classes named %r, which count as one", name, merged)

    classes = [{**category, "id": None} for category in target]
    for index in sorted(indices, key=labelled.__contains__):  # of namesakes, the labelled one wins
        classes[indices[index]] = dict(source[index])
    if is_federated(records):
        frequency_by_id = frequencies(read_categories(metadata.json_file))
        for category in classes:
            if category["id"] in frequency_by_id:
                category["frequency"] = frequency_by_id[category["id"]]
    ignore = metadata.get("ignore_label", 255)
    return [_renumbered(record, indices, ignore) for record in records], classes


def _labelled_classes(records: list[Record], count: int) -> set[int]:
    if any("sem_seg_file_name" in record for record in records):
        return set(range(count))  # a label image may hold any
    return {
        label["category_id"]
        for record in records
        for label in (*record.get("annotations", ()), *record.get("segments_info", ()))
    }


def _renumbered(record: Record, indices: dict[int, int], ignore: int) -> Record:
    record = record | class_lists(record, indices)
    for key in {"annotations", "segments_info"} & record.keys():
        record[key] = [{**x, "category_id": indices[x["category_id"]]} for x in record[key]]
    if "sem_seg_file_name" in record:
        stored = record.get("label_classes") or {i: i for i in indices} | {ignore: IGNORED}
        record["label_classes"] = {value: indices.get(i, IGNORED) for value, i in stored.items()}
    return record


def _unmatched_error(
    cfg: CfgNode, model: ModelClasses, name: str, unmatched: list[int], free: Classes
) -> InputError:
    """Offer a mapping of the `unmatched` classes to the model's `free` ones, to be checked."""
    classes = dataset_classes(name)
    free_names = {plain_name(category): category["name"] for category in free}
    offer = dict(cfg.DATASETS.CLASS_MAP)
    for index in unmatched[:MAX_OFFERED]:
        close = get_close_matches(plain_name(classes[index]), free_names, n=1, cutoff=0.7)
        offer[classes[index]["name"]] = free_names[close[0]] if close else "?"
    choices = [choice for choice in free_names.values() if choice not in offer.values()]
    listed = shorten(", ".join(choices), 150, placeholder=" ...")
    hint = f" The model has {listed}." if choices and "?" in offer.values() else ""
    return InputError(
        f"the dataset {name} has classes that the model does not have by name: {len(unmatched)}, "
        f"first {classes[unmatched[0]]['name']!r}.{hint} The model's names come from "
        f"{model.origin}; if they are wrong, list them in MODEL.CLASSES. If the classes are the "
        "same, check and add: "
        f"DATASETS.CLASS_MAP {shlex.quote(json.dumps(offer, ensure_ascii=False))}"
    )
