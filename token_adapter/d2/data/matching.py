"""Matching two lists of classes by name, since each labelling tool numbers them its own way."""

from __future__ import annotations

import json
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import NoReturn

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.lvis import class_lists
from token_adapter.d2.modeling.classes import Classes, plain_name
from token_adapter.errors import InputError

MAX_OFFERED, MAX_LISTED = 150, 12


def match_classes(given: Classes, known: Classes) -> dict[int, int]:
    """Map places in `given` to places in `known`. One with no namesake there is left out."""
    places = defaultdict(list)
    for index, category in enumerate(known):
        places[plain_name(category)].append(index)
    names = list(map(plain_name, given))
    if names == list(map(plain_name, known[: len(names)])):
        return {index: index for index in range(len(given))}

    matched = {}
    for index, (name, category) in enumerate(zip(names, given, strict=True)):
        found = places.get(name, [])
        if len(found) > 1:  # classes of one name are told apart by their exact name or their id
            exact = [i for i in found if known[i]["name"] == category["name"]]
            found = (
                exact if len(exact) == 1 else [i for i in found if known[i]["id"] == category["id"]]
            )
        if len(found) == 1:
            matched[index] = found[0]
    return matched


def refuse_unmatched(
    source: str, lost: Sequence[str], free: Classes, earlier: Mapping[str, str]
) -> NoReturn:
    """Offer a mapping of the `lost` names to the model's `free` classes, for the user to check."""
    names = {plain_name(category): category["name"] for category in free}
    offer = dict(earlier)
    for name in lost if len(lost) <= MAX_OFFERED else lost[:MAX_LISTED]:
        close = get_close_matches(plain_name({"name": name}), names, n=1, cutoff=0.7)
        offer[name] = names[close[0]] if close else "?"
    others = [name for name in names.values() if name not in offer.values()]
    choices = (
        f" The model has {', '.join(others[:MAX_LISTED])}{', ...' * (len(others) > MAX_LISTED)}."
    )
    raise InputError(
        f"{source} has classes that the model does not have by name: {len(lost)}, first "
        f"{lost[0]!r}.{choices * bool(others and '?' in offer.values())} If the model's names are "
        "wrong, list them in MODEL.CLASSES. If the classes are the same, check and add: "
        f"DATASETS.CLASS_MAP {shlex.quote(json.dumps(offer, ensure_ascii=False))}"
    )


def used_classes(records: list[Record], count: int) -> set[int]:
    """A label image may hold any class."""
    if any("sem_seg_file_name" in record for record in records):
        return set(range(count))
    labels = (
        x for r in records for key in ("annotations", "segments_info") for x in r.get(key, ())
    )
    return {label["category_id"] for label in labels}


def renumbered(
    records: list[Record], places: dict[int, int], ignore_from: int, ignore_to: int
) -> list[Record]:
    """Return the records with other class numbers, and another value for unlabelled pixels."""
    pixels = places | {ignore_from: ignore_to}
    is_same = all(a == b for a, b in places.items())
    changed = []
    for record in map(dict, records):
        for key in () if is_same else {"annotations", "segments_info"} & record.keys():
            record[key] = [{**x, "category_id": places[x["category_id"]]} for x in record[key]]
        record.update(class_lists(record, places))
        if "sem_seg_file_name" in record:
            stored = record.get("label_classes")
            record["label_classes"] = (
                {k: pixels[v] for k, v in stored.items()} if stored else pixels
            )
        changed.append(record)
    return changed
