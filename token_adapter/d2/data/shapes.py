"""One annotation's mask and box, from the forms that labelling tools write to one form."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from pycocotools import mask as rle

Size = tuple[int, int]  # height, width
Shape = list[list[float]] | dict[str, Any]  # polygons, or compressed run lengths

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}


def number(value: Any, key: str) -> Any:
    """Read a finite number, which may have been saved as text."""
    try:
        read = float(_WORDS.get(value.lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        read = math.nan
    if not math.isfinite(read):
        raise ValueError(f"needs finite numbers as {key!r}: got {value!r:.40}")
    return int(read) if read.is_integer() else read


def flag(value: Any, key: str, default: int) -> int:
    read = default if value in (None, "") else number(value, key)
    if read not in (0, 1):
        raise ValueError(f"needs 0 or 1 as {key!r}: got {value!r}")
    return read


def read_box(value: Any) -> list[float] | None:
    """Return x, y, width and height, or None for a placeholder."""
    if value is None or len(value) == 0:
        return None
    if isinstance(value, str | dict) or len(value) != 4:
        raise ValueError(f"needs x, y, width and height as 'bbox': got {value!r:.40}")
    x, y, width, height = (number(item, "bbox") for item in value)
    if not (width or height):
        return None
    return [min(x, x + width), min(y, y + height), abs(width), abs(height)]  # dragged up or left


def read_shape(value: Any, size: Size) -> tuple[Shape | None, int]:
    """Return the mask, if there is one, and how many outlines had fewer than three points."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if value is None or len(value) == 0:
        return None, 0
    if isinstance(value, dict):
        return _run_lengths(value, size), 0
    if not isinstance(value, list):
        raise ValueError(f"needs polygons or run lengths as 'segmentation': got {value!r:.40}")
    is_one_outline = not isinstance(value[0], list) or all(map(_is_point, value))
    outlines = [_outline(points) for points in ([value] if is_one_outline else value)]
    kept = [points for points in outlines if len(points) >= 6]
    return kept or None, sum(0 < len(points) < 6 for points in outlines)


def _is_point(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def _outline(points: Any) -> list[float]:
    if not isinstance(points, list):
        raise ValueError(f"needs a list of numbers as a polygon: got {points!r:.40}")
    if all(map(_is_point, points)):
        points = [value for point in points for value in point]
    if not ({*map(type, points)} <= {int, float} and math.isfinite(sum(points))):
        points = [number(value, "segmentation") for value in points]
    if len(points) % 2:
        raise ValueError(f"has a polygon of {len(points)} numbers, which are not x, y pairs")
    return points


def _run_lengths(value: dict[str, Any], size: Size) -> dict[str, Any] | None:
    stated = tuple(number(side, "size") for side in value.get("size") or size)
    counts = value.get("counts")
    if counts is None:
        raise ValueError("needs 'counts' in its run lengths")
    if len(counts) == 0:
        return None
    if stated != size:
        raise ValueError(f"has a mask of size {list(stated)}, but its image's is {list(size)}")
    if isinstance(counts, list):
        runs = np.array([number(count, "counts") for count in counts])
    else:
        runs = _decompressed(counts.encode() if isinstance(counts, str) else counts)
    # pycocotools checks nothing, and would draw another mask or never end.
    if runs.dtype.kind != "i" or runs.min() < 0 or runs.sum() != size[0] * size[1]:
        raise ValueError(f"has run lengths that do not cover its {size[1]} x {size[0]} image")
    if not runs[1::2].any():
        return None
    packed = rle.frPyObjects({"size": list(size), "counts": runs.tolist()}, *size)
    return {"size": list(size), "counts": packed["counts"].decode()}


def _decompressed(text: bytes) -> Any:
    """COCO's text holds five bits a character, and a sixth that says more follow."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("has 'counts' that are not COCO's compressed run lengths")
    ends = np.flatnonzero(codes < 32)
    starts = np.append(0, ends[:-1] + 1)
    lengths = ends - starts + 1
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends] >> 4) << (5 * lengths)  # the last bit is the sign
    for first in (1, 2):  # from the fourth on, each is a difference from the last but one
        runs[first::2] = runs[first::2].cumsum()
    return runs


def encoded(shape: Shape, height: int, width: int) -> Any:
    """Return the mask as pycocotools' compressed run lengths."""
    if isinstance(shape, list):
        return rle.merge(rle.frPyObjects(shape, height, width))
    return rle.frPyObjects(shape, height, width) if isinstance(shape["counts"], list) else shape


def extent(shape: Shape) -> list[float]:
    """Return the box of a mask, without drawing it."""
    if isinstance(shape, dict):
        return rle.toBbox(shape).tolist()
    xs, ys = ([value for points in shape for value in points[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def check_inside(box: list[float], size: Size, what: str) -> None:
    """Tools let a shape run over the edge, but not lie elsewhere."""
    for start, length, side in zip(box[:2], box[2:], size[::-1], strict=True):
        if not (-2 * side <= start <= side and 0 <= start + length <= 3 * side):
            raise ValueError(
                f"has a {what} at {_shown(box)}, outside its {size[1]} x {size[0]} image"
            )


def check_box_fits(box: list[float], around_mask: list[float]) -> None:
    """A box may be loose, or drawn apart from its mask, but both must be on the same object."""
    x, y, width, height = around_mask
    others = {
        "two corners": [x, y, x + width, y + height],
        "a centre and a size": [x + width / 2, y + height / 2, width, height],
    }
    for form, values in others.items() if _distance(box, around_mask) > 4 else ():
        if _distance(box, values) <= 1.5:
            raise ValueError(f"has {form} as 'bbox', which must be x, y, width and height")
    for axis in (0, 1):
        (start, length), (other, span) = box[axis::2], around_mask[axis::2]
        if min(start + length, other + span) - max(start, other) < min(length, span) / 2 - 2:
            raise ValueError(f"has the box {_shown(box)}, but its mask is at {_shown(around_mask)}")


def _distance(first: list[float], second: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def _shown(box: list[float]) -> str:
    return f"[{', '.join(f'{value:.4g}' for value in box)}]"
