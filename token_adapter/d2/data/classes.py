"""Lists of classes. Two lists are matched by name, since each tool numbers them its own way."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from token_adapter.d2.data.coco_json import id_order, plain_id

Category = dict[str, Any]  # `id`, `name` and `isthing`
Classes = list[Category]

CLASS_ORDERS = "things_first", "id"


def plain_name(category: Mapping[str, Any]) -> str:
    """Names that differ only in case or spacing are the same name."""
    return " ".join(unicodedata.normalize("NFKC", category["name"]).casefold().split())


def sorted_classes(categories: Iterable[Mapping[str, Any]], order: str) -> Classes:
    """Return the categories by id. Unless `order` is `id`, things come before stuff."""
    classes = [
        {"id": category["id"], "name": category["name"], "isthing": category.get("isthing", 1)}
        for category in categories
    ]
    classes.sort(key=lambda category: id_order(plain_id(category["id"])))
    if order != "id":
        classes.sort(key=lambda category: not category["isthing"])
    return classes


def match_classes(source: Classes, target: Classes) -> dict[int, int]:
    """Map indices in `source` to indices in `target`, leaving out classes that have no match."""
    names, target_names = list(map(plain_name, source)), list(map(plain_name, target))
    if names == target_names[: len(names)]:
        return {index: index for index in range(len(source))}
    namesakes = defaultdict(list)
    for index, name in enumerate(target_names):
        namesakes[name].append(index)

    matches: dict[int, int] = {}
    for index, (name, category) in enumerate(zip(names, source, strict=True)):
        # Classes that share a name are told apart by its exact spelling, or by their ids.
        same_spelling = [i for i in namesakes[name] if target[i]["name"] == category["name"]]
        same_id = [i for i in namesakes[name] if target[i]["id"] == category["id"]]
        for candidates in (namesakes[name], same_spelling, same_id):
            if len(candidates) == 1:
                matches.setdefault(index, candidates[0])
    return matches
