"""Matching two lists of classes by name, since each labelling tool numbers them its own way."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Collection

from token_adapter.d2.classes import Classes, plain_name
from token_adapter.d2.data.coco_json import Record
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)


def match_classes(
    given: Classes, known: Classes, used: Collection[int], source: str, owner: str
) -> dict[int, int]:
    """Map places in `given` to places in `known`. Those in `used` have labels, and must match."""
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
    lost = [given[index]["name"] for index in sorted(used) if index not in matched]
    if not lost:
        for place, count in Counter(matched[index] for index in used).items():
            if count > 1:
                name = known[place]["name"]
                logger.warning("%s has several classes named %r, which count as one", source, name)
        return matched
    things = sum(category["isthing"] for category in known)
    if len(given) in (len(known), things) and all(a == b for a, b in matched.items()):
        renamed = next(index for index in sorted(used) if index not in matched)
        logger.warning(
            "%s and %s name %d classes differently, so those are matched by order: %r is %r",
            *(source, owner, len(given) - len(matched), lost[0], known[renamed]["name"]),
        )
        return {index: index for index in range(len(given))}
    raise InputError(
        f"{source} has labels of {len(lost)} classes that match none of {owner} by name, "
        f"such as {lost[0]!r}. MODEL.CLASSES names a model's classes"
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
        if "sem_seg_file_name" in record:
            stored = record.get("label_classes")
            record["label_classes"] = (
                {k: pixels[v] for k, v in stored.items()} if stored else pixels
            )
        changed.append(record)
    return changed
