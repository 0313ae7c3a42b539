"""Swin's windows as index tables, so that no padded or rolled copy of a grid is needed.

Shapes: T tokens lie in n windows of S slots. Slots without a token are padding.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.backend import shape_cache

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
    mask: Tensor | None  # (S, S), or from `any_grid` (n, 1, S, S)
    # In a part, a run's windows also share their padding, and runs of one kind share both.
    filled: tuple[Tensor, Tensor] | None = None  # the slots with a token and without, if any are
    kind: int = 0


class Windows(NamedTuple):
    source: Tensor  # (n, S): the token in each slot, T for padding
    slot: Tensor  # (T,): the slot of each token
    runs: tuple[Run, ...]
    in_order: bool = False  # token i is in slot i, and there is no padding
    by_window: bool = False  # tokens are in the order of their slots, as in a part


class Part(NamedTuple):
    """A few windows, over a table of just their tokens."""

    tokens: Tensor  # (t,): rows of the whole table
    windows: Windows


@shape_cache
def whole_grid(tiling: Tiling, device: torch.device) -> Windows:
    sources, runs = [], []
    for rows, row_side in _axis_runs(tiling, 0, device):
        for columns, column_side in _axis_runs(tiling, 1, device):
            sources.append(_sources(rows, columns, tiling.grid))
            mask = _shift_mask(tiling.window, (row_side, column_side), device)
            runs.append(Run(int(sources[-1].shape[0]), mask))
    return _windows(torch.cat(sources), tiling.grid, runs)


def any_grid(tiling: Tiling, device: torch.device) -> Windows:
    """Like `whole_grid`, for one image whose sizes are free: one run, with a mask per window."""
    lines, wrapped = [_lines(tiling, axis, device) for axis in (0, 1)], []
    for axis_lines, shift in zip(lines, tiling.shift, strict=True):
        positions = torch.arange(axis_lines.numel(), device=device)
        wrapped.append((positions >= axis_lines.numel() - shift).long().view_as(axis_lines))
    source, mask = _sources(lines[0], lines[1], tiling.grid), None
    if any(tiling.shift):
        region = (2 * wrapped[0][:, None, :, None] + wrapped[1][None, :, None, :]).view_as(source)
        mask = (region[:, None, :, None] != region[:, None, None]) * SHIFT_PENALTY
    return _windows(source, tiling.grid, [Run(source.shape[0], mask)])


def _sources(rows: Tensor, columns: Tensor, grid: Size) -> Tensor:
    """Return the tokens (n, S) of the windows that have these lines, each (windows, side)."""
    (height, width), y, x = grid, rows[:, None, :, None], columns[None, :, None, :]
    source = torch.where((y < height) & (x < width), y * width + x, height * width)
    return source.flatten(2).flatten(0, 1)


def _windows(source: Tensor, grid: Size, runs: list[Run]) -> Windows:
    tokens, slots = grid[0] * grid[1], torch.arange(source.numel(), device=source.device)
    slot = slots.new_zeros(tokens + 1).scatter(0, source.flatten(), slots)[:tokens]
    return Windows(source, slot, tuple(runs))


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
    return tuple(_part(runs, tokens) for runs in parts.values())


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


def _part(runs: list[tuple[Run, Tensor]], tokens: int) -> Part:
    source = torch.cat([rows for _, rows in runs])
    real = source < tokens
    slot = real.flatten().nonzero()[:, 0]
    local = torch.full_like(source, len(slot)).masked_scatter(real, torch.arange(len(slot)))
    windows = Windows(local, slot, tuple(run for run, _ in runs), bool(real.all()), by_window=True)
    return Part(source[real], windows)


def _lines(tiling: Tiling, axis: int, device: torch.device) -> Tensor:
    """Return the lines of each window along one axis, (n, side)."""
    size, side, shift = tiling.grid[axis], tiling.window[axis], tiling.shift[axis]
    padded = size + -size % side
    position = torch.arange(padded, device=device)
    if tiling.rolls_first:
        return torch.where(position < size, (position + shift) % size, size).view(-1, side)
    return ((position + shift) % padded).view(-1, side)


def _axis_runs(tiling: Tiling, axis: int, device: torch.device) -> list[tuple[Tensor, int]]:
    """List runs of windows along one axis: their lines (n, side), and how many wrapped around."""
    lines, shift = _lines(tiling, axis, device), tiling.shift[axis]
    if not shift or len(lines) == 1:
        return [(lines, shift)]
    return [(lines[:-1], 0), (lines[-1:], shift)]


def _shift_mask(window: Size, wrapped: Size, device: torch.device) -> Tensor | None:
    if wrapped == (0, 0):
        return None
    below = torch.arange(window[0], device=device) >= window[0] - wrapped[0]
    right = torch.arange(window[1], device=device) >= window[1] - wrapped[1]
    region = (2 * below[:, None].long() + right.long()).flatten()
    return (region[:, None] != region) * SHIFT_PENALTY


@shape_cache
def relative_position_index(window: Size, device: torch.device) -> Tensor:
    """Return the row of the position-bias table for each pair of slots, (S, S)."""
    height, width = window
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    offsets = (rows[:, None] * (2 * width - 1) + columns).flatten()
    return offsets[:, None] - offsets + (height - 1) * (2 * width - 1) + width - 1
