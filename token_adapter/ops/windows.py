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
    mask: Tensor | None  # (S, S)


class Windows(NamedTuple):
    source: Tensor  # (n, S): the token in each slot, T for padding
    slot: Tensor  # (T,): the slot of each token
    runs: tuple[Run, ...]
    in_order: bool = False  # token i is in slot i, and there is no padding


class Part(NamedTuple):
    """A few windows, over a table of just their tokens."""

    tokens: Tensor  # (t,): rows of the whole table
    windows: Windows


@shape_cache
def whole_grid(tiling: Tiling, device: torch.device) -> Windows:
    (height, width), tokens = tiling.grid, tiling.grid[0] * tiling.grid[1]
    sources, runs = [], []
    for rows, row_side in _axis_runs(tiling, 0, device):
        for columns, column_side in _axis_runs(tiling, 1, device):
            y, x = rows[:, None, :, None], columns[None, :, None, :]
            source = torch.where((y < height) & (x < width), y * width + x, tokens)
            sources.append(source.flatten(2).flatten(0, 1))
            mask = _shift_mask(tiling.window, (row_side, column_side), device)
            runs.append(Run(int(sources[-1].shape[0]), mask))
    source = torch.cat(sources)
    slots = torch.arange(source.numel(), device=device)
    slot = slots.new_zeros(tokens + 1).scatter(0, source.flatten(), slots)[:tokens]
    return Windows(source, slot, tuple(runs))


@shape_cache
def grid_parts(tiling: Tiling, slots_per_part: int) -> tuple[Part, ...]:
    """Split the windows into parts of similar size, for the CPU."""
    whole = whole_grid(tiling, torch.device("cpu"))
    count, tokens = whole.source.shape[0], whole.slot.shape[0]
    step = -(-count // -(-whole.source.numel() // slots_per_part))
    parts = []
    for start in range(0, count, step):
        source = whole.source[start : start + step]
        real = source < tokens
        slot = real.flatten().nonzero()[:, 0]
        local = torch.full_like(source, len(slot)).masked_scatter(real, torch.arange(len(slot)))
        runs, first = [], 0
        for run in whole.runs:
            shared = min(first + run.windows, start + step) - max(first, start)
            if shared > 0:
                runs.append(Run(shared, run.mask))
            first += run.windows
        parts.append(Part(source[real], Windows(local, slot, tuple(runs), bool(real.all()))))
    return tuple(parts)


def _axis_runs(tiling: Tiling, axis: int, device: torch.device) -> list[tuple[Tensor, int]]:
    """List runs of windows along one axis: their lines (n, side), and how many wrapped around."""
    size, side, shift = tiling.grid[axis], tiling.window[axis], tiling.shift[axis]
    padded = size + -size % side
    position = torch.arange(padded, device=device)
    if tiling.rolls_first:
        lines = torch.where(position < size, (position + shift) % size, size)
    else:
        lines = (position + shift) % padded
    lines = lines.view(-1, side)
    if not shift or padded == side:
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
    place = (rows[:, None] * (2 * width - 1) + columns).flatten()
    return place[:, None] - place + (height - 1) * (2 * width - 1) + width - 1
