"""Masks and maps as runs of equal pixels, of which there are hundreds of times fewer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

BYTES_AT_ONCE = 2**22
Integers = NDArray[np.int64]


def encode_masks(bits: Tensor, width: int) -> list[dict[str, Any]]:
    """Return COCO's compressed run lengths of masks packed to bits, (n, H, ceil(W / 8))."""
    count, height, row_bytes = bits.shape
    step, texts = max(1, BYTES_AT_ONCE // (height * row_bytes)), []
    for start in range(0, count, step):
        chunk = bits[start : start + step].numpy()
        texts += _texts(_run_starts(chunk, width), len(chunk), height, width)
    return [{"size": [height, width], "counts": text} for text in texts]


def _run_starts(bits: NDArray[np.uint8], width: int) -> Integers:
    """Return (mask, row, column), (3, N), of each pixel that differs from the one before it."""
    # Runs go down the columns, and each column goes on from the end of the one to its left.
    ends = np.unpackbits(bits[:, -1:], axis=2, count=width - 1)
    changes = np.empty_like(bits, order="C")
    changes[:, :1] = bits[:, :1] ^ np.packbits(np.pad(ends, [(0, 0), (0, 0), (1, 0)]), axis=2)
    np.bitwise_xor(bits[:, 1:], bits[:, :-1], out=changes[:, 1:])
    offsets = np.flatnonzero(changes != 0)
    byte, bit = np.divmod(np.flatnonzero(np.unpackbits(changes.ravel()[offsets]).view(bool)), 8)
    mask, row, byte_column = np.unravel_index(offsets[byte], changes.shape)
    return np.stack([mask, row, 8 * byte_column + bit])


def _texts(starts: Integers, count: int, height: int, width: int) -> list[bytes]:
    area, (mask, row, column) = height * width, starts
    # Each mask gets one more position, where its last run ends.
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
    """Return the pairs of values that two maps have at one pixel, and their pixels.

    The second map has no negative values.
    """
    (high, low), lengths = _runs(first, second)
    pairs, counts = _totals(high << 32 | low, lengths)
    return pairs >> 32, pairs & 2**32 - 1, counts


def relabelled(ids: ArrayLike, new: Mapping[int, int], others: int) -> NDArray[np.int32]:
    """Return the map with each id's `new` value, or else with `others`."""
    (starts,), lengths = _runs(ids)
    known, indices = np.unique(starts, return_inverse=True)
    values = np.array([new.get(key, others) for key in known.tolist()], np.int32)
    return np.repeat(values[indices], lengths).reshape(np.shape(ids))


def _runs(*maps: ArrayLike) -> tuple[list[Integers], Integers]:
    """Return each map's value in each run over which none of them changes, and the lengths."""
    flat = [np.asarray(values).ravel() for values in maps]
    changes = np.ones(len(flat[0]), bool)
    changes[1:] = np.logical_or.reduce([values[1:] != values[:-1] for values in flat])
    starts = np.flatnonzero(changes)
    lengths = np.diff(starts, append=len(changes))
    return [values[starts].astype(np.int64) for values in flat], lengths


def _totals(values: Integers, counts: Integers) -> tuple[Integers, Integers]:
    distinct, indices = np.unique(values, return_inverse=True)
    return distinct, np.bincount(indices, counts).astype(np.int64)
