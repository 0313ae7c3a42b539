"""Masks and maps as runs of equal pixels, of which there are hundreds of times fewer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

CPU_PIXELS, GPU_PIXELS = 2**23, 2**28  # at once
Integers = NDArray[np.int64]


def encode_masks(masks: Tensor) -> list[dict[str, Any]]:
    """Return COCO's compressed run lengths of (n, H, W). Only the runs' starts leave the device."""
    _, height, width = masks.shape
    step = max(1, (CPU_PIXELS if masks.is_cpu else GPU_PIXELS) // (height * width))
    pieces = masks.bool().split(step) if len(masks) else ()
    texts = [text for some in pieces for text in _texts(_run_starts(some), *some.shape)]
    return [{"size": [height, width], "counts": text} for text in texts]


def _run_starts(masks: Tensor) -> Integers:
    """Return (mask, row, column), (3, N), of each pixel that differs from the one before it."""
    # On a CPU, numpy finds them ten times faster than torch.
    library: Any = np if masks.is_cpu else torch
    pixels: Any = masks.numpy() if masks.is_cpu else masks
    is_used = pixels.any(2)
    is_used[:, 1:] = is_used[:, 1:] | is_used[:, :-1]
    is_used[:, 0] = True
    mask, row = library.where(is_used)  # most rows are blank, and so is the one above them
    before, tops = pixels[mask, row - 1], row == 0
    before[tops] = library.roll(before[tops], 1, 1)  # a column goes on from the last one's end
    before[tops, 0] = False
    (places,) = library.where((pixels[mask, row] != before).ravel())
    lines, columns = places // masks.shape[2], places % masks.shape[2]
    starts = library.stack([mask[lines], row[lines], columns])
    return starts if masks.is_cpu else starts.cpu().numpy()


def _texts(starts: Integers, count: int, height: int, width: int) -> list[bytes]:
    area, (mask, row, column) = height * width, starts
    # Each mask gets one more place, where its last run ends.
    last = np.arange(count) * (area + 1) + area
    ends = np.sort(np.concatenate([mask * (area + 1) + column * height + row, last]))
    mask, ends = np.divmod(ends, area + 1)
    first = np.searchsorted(mask, np.arange(count))
    lengths = np.diff(ends, prepend=0)
    lengths[first] = ends[first]
    # From a mask's fourth run on, the format stores the change from the last run of that colour.
    values = lengths - np.roll(lengths, 2) * (np.arange(len(ends)) - first[mask] > 2)
    # A character holds five bits of a signed value, and a sixth that says whether more follow.
    shifted = values[:, None] >> 5 * np.arange(int(abs(values).max()).bit_length() // 5 + 1)
    goes_on = (shifted >= 16) | (shifted < -16)
    is_written = np.concatenate([np.ones_like(goes_on[:, :1]), goes_on[:, :-1]], axis=1)
    characters = ((shifted & 31) + 32 * goes_on + 48)[is_written].astype(np.uint8)
    offsets = np.flatnonzero(characters < 48 + 32)[first[1:] - 1] + 1
    return [part.tobytes() for part in np.split(characters, offsets)]


def value_counts(values: ArrayLike) -> tuple[Integers, Integers]:
    """Return the distinct values of a map, in order, and their pixels."""
    (starts,), lengths = _runs(values)
    return _totals(starts, lengths)


def pair_counts(first: ArrayLike, second: ArrayLike) -> tuple[Integers, Integers, Integers]:
    """Return the pairs of values that two maps have at one place, and their pixels.

    The second map has no negative values.
    """
    (high, low), lengths = _runs(first, second)
    pairs, counts = _totals(high << 32 | low, lengths)
    return pairs >> 32, pairs & 2**32 - 1, counts


def relabelled(ids: ArrayLike, new: Mapping[int, int], others: int) -> NDArray[np.int32]:
    """Return the map with each id's `new` value, or else with `others`."""
    (starts,), lengths = _runs(ids)
    known, places = np.unique(starts, return_inverse=True)
    values = np.array([new.get(one, others) for one in known.tolist()], np.int32)
    return np.repeat(values[places], lengths).reshape(np.shape(ids))


def _runs(*maps: ArrayLike) -> tuple[list[Integers], Integers]:
    """Return each map's value in each run over which none of them changes, and the lengths."""
    flat = [np.asarray(one).ravel() for one in maps]
    changes = np.ones(len(flat[0]), bool)
    changes[1:] = np.logical_or.reduce([one[1:] != one[:-1] for one in flat])
    starts = np.flatnonzero(changes)
    return [one[starts].astype(np.int64) for one in flat], np.diff(starts, append=len(changes))


def _totals(values: Integers, counts: Integers) -> tuple[Integers, Integers]:
    distinct, places = np.unique(values, return_inverse=True)
    return distinct, np.bincount(places, counts).astype(np.int64)
