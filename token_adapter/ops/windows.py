"""Swin's windows as index tables, so that no padded or rolled copy of a grid is needed.

Shapes: T tokens lie in n windows of S slots. Slots without a token are padding.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.backend import shape_cache
from token_adapter.ops.sizes import are_free, length

Size = tuple[int, int]

SHIFT_PENALTY = -100.0  # added between tokens that only the cyclic shift brings together


class Tiling(NamedTuple):
    """How one block cuts its grid into windows."""

    grid: Size
    window: Size
    shift: Size = (0, 0)
    rolls_first: bool = False  # timm rolls and then pads; the others pad and then roll


class Run(NamedTuple):
    """Consecutive windows with the same shift mask."""

    windows: int
    mask: Tensor | None  # (1, 1, S, S) or, while sizes are free, (n, 1, S, S)
    # In a part, a run's windows also share their padding, and runs of one kind share both.
    filled: tuple[Tensor, Tensor] | None = None  # the slots with a token and without, if any are
    kind: int = 0


class Windows(NamedTuple):
    source: Tensor  # (n, S): the token in each slot, T for padding
    slot: Tensor  # (T,): the slot of each token
    runs: tuple[Run, ...]


class Part(NamedTuple):
    """A few windows, over a table of just their tokens."""

    tokens: Tensor  # (t,): rows of the whole table, window by window
    runs: tuple[Run, ...]


@shape_cache
def whole_grid(tiling: Tiling, device: torch.device) -> Windows:
    (height, width), sources, runs = tiling.grid, [], []
    for rows, below in _axis_runs(tiling, 0, device):
        for columns, right in _axis_runs(tiling, 1, device):
            y, x = rows[:, None, :, None], columns[None, :, None, :]
            source = torch.where((y < height) & (x < width), y * width + x, height * width)
            sources.append(source.flatten(2).flatten(0, 1))
            region = (2 * below[:, None, :, None] + right[None, :, None]).flatten(2).flatten(0, 1)
            mask = (region[:, None, :, None] != region[:, None, None]) * SHIFT_PENALTY
            runs.append(Run(length(sources[-1].shape[0]), mask if any(tiling.shift) else None))
    source = torch.cat(sources)
    slots = torch.arange(source.numel(), device=device)
    slot = slots.new_zeros(height * width + 1).scatter(0, source.flatten(), slots)
    return Windows(source, slot[: height * width], tuple(runs))


@shape_cache
def grid_parts(tiling: Tiling, slots_per_part: int) -> tuple[Part, ...]:
    """Split the windows into parts with similar numbers of tokens, for the CPU."""
    tokens = tiling.grid[0] * tiling.grid[1]
    share = tokens / -(-tokens // slots_per_part)
    parts: dict[int, list[tuple[Run, Tensor]]] = {}
    done = 0
    for run, source in _alike_windows(whole_grid(tiling, torch.device("cpu"))):
        count = source.shape[1] if run.filled is None else len(run.filled[0])
        middles = done + count * (torch.arange(run.windows) + 0.5)
        numbers, lengths = (middles / share).long().unique_consecutive(return_counts=True)
        for number, rows in zip(numbers.tolist(), source.split(lengths.tolist()), strict=True):
            parts.setdefault(number, []).append((run._replace(windows=len(rows)), rows))
        done += count * run.windows
    return tuple(
        Part(torch.cat([rows[rows < tokens] for _, rows in runs]), tuple(run for run, _ in runs))
        for runs in parts.values()
    )


def _alike_windows(windows: Windows) -> list[tuple[Run, Tensor]]:
    """Sort the windows into runs with the same mask and padding. Lists each with its sources."""
    runs: list[tuple[Run, Tensor]] = []
    sources = windows.source.split([run.windows for run in windows.runs])
    for run, source in zip(windows.runs, sources, strict=True):
        real = source < len(windows.slot)
        while len(source):
            same = (real == real[0]).all(dim=1)
            filled = (
                None if real[0].all() else (real[0].nonzero()[:, 0], (~real[0]).nonzero()[:, 0])
            )
            runs.append((Run(int(same.sum()), run.mask, filled, len(runs)), source[same]))
            source, real = source[~same], real[~same]
    return runs


def _axis_runs(tiling: Tiling, axis: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """List runs of windows along one axis: their lines (n, side), and which have wrapped around."""
    size, side, shift = tiling.grid[axis], tiling.window[axis], tiling.shift[axis]
    padded = size + -size % side
    position = torch.arange(padded, device=device).view(-1, side)
    lines = (position + shift) % (size if tiling.rolls_first else padded)
    if tiling.rolls_first:
        lines = torch.where(position < size, lines, size)
    wrapped = (position >= padded - shift).long()
    if are_free():  # one run, with a mask for each window
        return [(lines, wrapped)]
    if not shift or len(lines) == 1:
        return [(lines, wrapped[:1])]
    return [(lines[:-1], wrapped[:1]), (lines[-1:], wrapped[-1:])]


@shape_cache
def relative_position_index(window: Size, device: torch.device) -> Tensor:
    """Return the row of the position-bias table for each pair of slots, (S, S)."""
    height, width = window
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    offsets = (rows[:, None] * (2 * width - 1) + columns).flatten()
    return offsets[:, None] - offsets + (height - 1) * (2 * width - 1) + width - 1
