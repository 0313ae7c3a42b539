"""What COCO's instance and panoptic files share: images, categories, and the ids that link them."""

from __future__ import annotations

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from token_adapter.d2.data.annotation_flags import refuse_flags
from token_adapter.d2.data.lvis import CLASS_LISTS, is_federated
from token_adapter.d2.data.shapes import flag, number
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)

Record = dict[str, Any]

_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})(\.0*)?")


class Notes:
    """Counts what a reader left out or doubts, for one warning of each kind."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.subjects: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, subject: str) -> None:
        self.subjects[kind].append(subject)

    def warn(self) -> None:
        for kind, subjects in self.subjects.items():
            logger.warning("%s: %s: %d, first %s", self.source, kind, len(subjects), subjects[0])


@contextmanager
def naming(source: object, subject: str) -> Iterator[None]:
    """Turn a fault in one entry into a message that names it."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{source}: {subject} {error}") from error
    except (TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{source}: {subject} has a value of the wrong kind: {error}") from error


def needed(entry: Record, key: str) -> Any:
    if entry.get(key) in (None, ""):
        raise ValueError(f"has no {key!r}")
    return entry[key]


def read_id(entry: Record, key: str) -> int | str:
    """Text stays as it is spelt, since other tools compare results with the file."""
    value = needed(entry, key)
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict) or value % 1:
        raise ValueError(f"needs a whole number or text as {key!r}: got {value!r:.40}")
    return int(value)


def plain_id(value: int | str) -> int | str:
    """Return what links entries: `1`, `1.0` and `"1"` are one id."""
    if not isinstance(value, str):
        return value
    return int(value.partition(".")[0]) if _WHOLE.fullmatch(value.strip()) else value.strip()


def by_plain_id(entries: list[Record]) -> dict[int | str, Record]:
    return {plain_id(entry["id"]): entry for entry in entries}


def id_order(value: int | str) -> tuple[bool, Any]:
    return isinstance(value, str), value


def read_coco_json(path: str | Path) -> Record:
    """Return the file with checked images and categories. Its annotations are as it has them."""
    contents = _parse(path)
    contents["categories"] = _categories(contents, path)
    images = _entries(contents, "images", path)
    is_lvis, categories = is_federated(images), by_plain_id(contents["categories"])
    for index, image in enumerate(images, start=1):
        with naming(path, f"entry {index} of its images"):
            image["id"] = read_id(image, "id")
            _name_photo(image, is_lvis)
            refuse_flags(image)
            for key in CLASS_LISTS if is_lvis else ():
                ids = [plain_id(read_id({key: value}, key)) for value in image.get(key) or []]
                if unlisted := {*ids} - categories.keys():
                    raise ValueError(f"has {unlisted.pop()!r} in {key!r}, which is no category")
                image[key] = [categories[category_id]["id"] for category_id in ids]
            for key in ("height", "width"):
                if (value := image.pop(key, None)) not in (None, ""):
                    image[key] = number(value, key)
                    if image[key] < 1 or image[key] % 1:
                        raise ValueError(f"needs a whole number above 0 as {key!r}: got {value!r}")
    _refuse_repeated_ids(images, "images", path)
    has_labels = contents.get("annotations") is not None
    contents["annotations"] = _entries(contents, "annotations", path) if has_labels else []
    return {"info": {}, **contents}


def _name_photo(image: Record, is_lvis: bool) -> None:
    """LVIS names a photo by its address, which ends in the folder of COCO that has it."""
    if image.get("coco_url") and (is_lvis or not image.get("file_name")):
        folder, name = ["", *image["coco_url"].split("/")][-2:]
        image["other_names"] = [str(PurePosixPath(folder, name)), name]
        image["file_name"] = image.get("file_name") or image["other_names"][0]
    image["file_name"] = file_name(image)


def file_name(entry: Record) -> str:
    return needed(entry, "file_name").replace("\\", "/")  # as a tool on Windows wrote it


def read_categories(path: str | Path) -> list[Record]:
    """Return a file's checked categories. It is parsed again only after it has changed."""
    stat = Path(path).stat() if Path(path).is_file() else None
    return _read_categories(Path(path).absolute(), stat and (stat.st_mtime_ns, stat.st_size))


@lru_cache(maxsize=8)
def _read_categories(path: Path, version: object) -> list[Record]:
    """Annotations are dropped as they are parsed: COCO's for training would take 2.5 GB."""
    return _categories(_parse(path, lambda entry: None if "image_id" in entry else entry), path)


def _parse(path: str | Path, object_hook: Callable[[Record], Any] | None = None) -> Record:
    if Path(path).is_dir():
        raise InputError(
            f"{path} is a folder, and labels are one JSON file in COCO's format: convert YOLO or "
            "VOC files to that"
        )
    try:
        contents = json.loads(Path(path).read_bytes(), object_hook=object_hook)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON, which labels in COCO's format are: {error}"
        ) from error
    return contents if isinstance(contents, dict) else {}


def _entries(contents: Record, part: str, path: str | Path) -> list[Record]:
    entries = contents.get(part)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} is not in COCO's format: it has no list of {part!r}")
    return entries


def _categories(contents: Record, path: str | Path) -> list[Record]:
    categories = _entries(contents, "categories", path)
    for index, category in enumerate(categories, start=1):
        with naming(path, f"entry {index} of its categories"):
            category.update(read_category(category))
            refuse_flags(category)
    if not categories:
        raise InputError(f"{path} lists no categories")
    _refuse_repeated_ids(categories, "categories", path)
    return categories


def read_category(entry: Record) -> Record:
    name = needed(entry, "name")
    if isinstance(name, list | dict) or not str(name).encode().strip():  # it must be Unicode too
        raise ValueError(f"needs text as 'name': got {name!r:.40}")
    is_thing = flag(entry.get("isthing"), "isthing", default=1)
    return {"id": read_id(entry, "id"), "name": str(name), "isthing": is_thing}


def _refuse_repeated_ids(entries: list[Record], part: str, path: str | Path) -> None:
    for value, count in Counter(plain_id(entry["id"]) for entry in entries).items():
        if count > 1:
            raise InputError(f"{path} gives the same id to several {part}: {value!r}")
