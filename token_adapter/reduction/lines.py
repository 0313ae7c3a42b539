"""`lines`: evenly spaced rows and columns survive, and every other token joins one nearby."""

from __future__ import annotations

import torch
from torch import Tensor

from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.merging import Merged, merge
from token_adapter.reduction.neighbours import (
    at_neighbours,
    local_cosines,
    neighbour_index,
    normalise,
)
from token_adapter.reduction.paper import kept_lines
from token_adapter.reduction.shrunk import Site

RADIUS = 2


def shrink_lines(tokens: Tensor, site: Site) -> Merged:
    normalised = normalise(tokens)
    groups = group_lines(normalised.detach(), site.size, site.span.r)
    return merge(tokens, site, groups, normalised)


def group_lines(normalised: Tensor, size: Size, r: tuple[float, float]) -> Groups:
    """Group tokens (B, N, C) of a grid of `size`."""
    device = normalised.device
    kept = kept_lines(size[0], r[0]), kept_lines(size[1], r[1])
    rows, columns = (_nearest_kept(size[axis], kept[axis], device) for axis in (0, 1))
    nearest = (rows[:, None] * size[1] + columns).flatten()
    survives = nearest == torch.arange(nearest.shape[0], device=device)

    allowed = at_neighbours(survives[None].float(), size, RADIUS) > 0
    best, choice = local_cosines(normalised, size, RADIUS).masked_fill(~allowed, -2).max(dim=2)
    similar = neighbour_index(size, RADIUS, device).gather(1, choice.t()).t()
    # At high ratios no survivor may be in reach, and the nearest one has to do.
    leaders = torch.where(~survives & (best > -2), similar, nearest)
    return Groups.from_leaders(leaders, kept[0] * kept[1])


def _nearest_kept(lines: int, kept: int, device: torch.device) -> Tensor:
    """Cut `lines` into `kept` equal bands, and return the middle line of each line's band."""
    band = (2 * torch.arange(lines, device=device) + 1) * kept // (2 * lines)
    return (2 * band + 1) * lines // (2 * kept)
