"""LVIS's form of a COCO file: each image says for which classes its labels can be trusted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

Record = dict[str, Any]

ABSENT, PARTLY_LABELLED = CLASS_LISTS = "neg_category_ids", "not_exhaustive_category_ids"
FREQUENCIES = "r", "c", "f"  # rare, common, frequent


def is_federated(images: Iterable[Record]) -> bool:
    return any(key in image for image in images for key in CLASS_LISTS)


def class_lists(image: Record, numbers: Mapping[Any, int]) -> dict[str, list[int]]:
    """Return an image's two lists, renumbered. A class without a number is never predicted."""
    return {
        key: [numbers[number] for number in image[key] if number in numbers]
        for key in CLASS_LISTS
        if key in image
    }


def frequencies(categories: Iterable[Mapping[str, Any]]) -> dict[Any, str]:
    """Map the ids of the categories that have one of `FREQUENCIES` to it."""
    return {c["id"]: c["frequency"] for c in categories if c.get("frequency") in FREQUENCIES}
