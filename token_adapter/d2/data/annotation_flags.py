"""What labelling tools write beside COCO's own keys, that changes a shape or how it is scored."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import Any

from token_adapter.d2.data.shapes import flag, number, read_box

Record = dict[str, Any]

# Keys are compared in lower case, without punctuation, at the top and under `attributes`.
_NOT_SCORED = "iscrowd", "ignore", "ignored", "ignoreflag", "difficult", "isgroupof"
_ANGLES = "rotation", "angle", "theta"
_ROTATED_BOXES = "rbox", "rbbox", "obb", "rotatedbbox"
_FORM_KEYS = "bboxmode", "bboxformat"
_CORNERS, _SIZES = ("xyxy", "xyxyabs", "0"), ("xywh", "xywhabs", "1", "coco")  # BoxMode's too
_UNFOLLOWED = "ignore", "ignoreineval", "ignoreregions", "ignoredregions", "rotation"
_OFF = 0, "0", "false", "False"
_COCO_KEYS = {"id", "image_id", "category_id", "segmentation", "bbox", "area", "attributes"}


def flags_of(entry: Record) -> Record:
    """Return the keys beside COCO's that have a value."""
    inner = entry.get("attributes")
    pairs = [*(inner.items() if isinstance(inner, dict) else ()), *entry.items()]
    flags: Record = {}
    for key, value in pairs:
        # Of two spellings, the one that is on counts.
        if (
            key not in _COCO_KEYS
            and value not in (None, "", [])
            and flags.get(_plain(key), 0) in _OFF
        ):
            flags[_plain(key)] = value
    return flags


@cache
def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def is_unscored(flags: Record) -> int:
    """An object that is marked to be passed over counts as a crowd."""
    return max((flag(flags[key], key, default=0) for key in _NOT_SCORED if key in flags), default=0)


def refuse_flags(entry: Record) -> None:
    """An image or a category has no flags that we follow."""
    flags = flags_of(entry)
    for key in _UNFOLLOWED:
        if flags.get(key, 0) not in _OFF:
            raise ValueError(
                f"has {key!r}, which we cannot follow. Remove the entry or the key; "
                "an annotation with 'iscrowd' 1 marks a region to pass over"
            )


def flagged_box(entry: Record, flags: Record, mask: Any) -> list[float] | None:
    """Return x, y, width and height. A rotated box becomes the upright one around it."""
    box = _in_stated_form(entry.get("bbox"), flags)
    inner = entry.get("attributes")
    # CVAT's, in degrees about the centre
    degrees = number((isinstance(inner, dict) and inner.get("rotation")) or 0, "rotation") % 180
    if degrees and isinstance(mask, list):
        raise ValueError("has a polygon and a 'rotation': turn its points, and remove the key")
    if mask is not None or box is None:  # a mask decides the shape, and the box is held against it
        return None if degrees else box
    if degrees:
        return _around_rotated(box, degrees)
    angles = [key for key in _ANGLES if key in flags and number(flags[key], key) % 360]
    for key in angles + [key for key in _ROTATED_BOXES if key in flags]:
        if not (key == "rotation" and "rotation" not in entry):  # half a turn changes nothing
            raise ValueError(
                f"has {key!r}, in a convention that we do not know. Give the rotated box as a "
                "polygon, or its degrees as CVAT does, in attributes.rotation"
            )
    return box


def states_form(flags: Record) -> bool:
    return any(key in flags for key in _FORM_KEYS)


def _in_stated_form(value: Any, flags: Record) -> list[float] | None:
    stated = next((flags[key] for key in _FORM_KEYS if key in flags), "xywh")
    form = _plain(str(stated)).removeprefix("boxmode")
    if form not in _CORNERS + _SIZES:
        raise ValueError(
            f"has its box in the form {stated!r:.40}, which is not XYWH_ABS or XYXY_ABS"
        )
    if form in _CORNERS and isinstance(value, list) and len(value) == 4:
        left, top, right, bottom = (number(corner, "bbox") for corner in value)
        value = [left, top, right - left, bottom - top]
    return read_box(value)


def _around_rotated(box: list[float], degrees: float) -> list[float]:
    x, y, width, height = box
    cos, sin = (round(abs(turn(math.radians(degrees))), 12) for turn in (math.cos, math.sin))
    wide, high = width * cos + height * sin, width * sin + height * cos
    return [x + (width - wide) / 2, y + (height - high) / 2, wide, high]
