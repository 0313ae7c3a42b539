"""`adaptive`: merge nearby tokens that are alike, wherever they are, until M groups are left.

A group lives at the cell of its leader. Tokens are compared once; after that, rounds work on the
table (B, N, K) of mean cosine distances between each group and those around it, so their cost does
not depend on the channels. Shapes never depend on the image, and nothing is read from the device.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import is_tuned_cpu, large_shape_cache, shape_cache
from token_adapter.ops.rows import take_rows
from token_adapter.ops.sizes import are_free, length
from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.merging import Merged, merge
from token_adapter.reduction.neighbours import (
    at_neighbours,
    local_cosines,
    neighbour_index,
    normalise,
    offsets,
)
from token_adapter.reduction.shrunk import Site

RADIUS = 3
CHEAP_PER_MERGE = 1.5  # groups that may merge in a round, per merge that is still to be made
LEFT_PER_ROUND = 0.87  # about the share of the groups that a round leaves, on photos
MOST_HOPS = 22  # log2 of the most tokens, for a graph that does not know their number
TIE_BREAK = 1e-4
_NEVER = 1e9  # a cost beyond any real one


def shrink_adaptive(tokens: Tensor, site: Site) -> Merged:
    normalised = normalise(tokens)
    groups = group_adaptive(normalised.detach(), site.size, site.kept)
    return merge(tokens, site, groups, normalised)


def group_adaptive(normalised: Tensor, size: Size, count: int) -> Groups:
    """Put tokens (B, N, C) of a grid of `size` into exactly `count` groups."""
    return Groups.from_leaders(adaptive_leaders(normalised, size, count, RADIUS), count)


def adaptive_leaders(normalised: Tensor, size: Size, count: int, radius: int) -> Tensor:
    """Return the cell (B, N) of each token's leader. Partners lie within `radius` cells."""
    batch, tokens, device = normalised.shape[0], size[0] * size[1], normalised.device
    distances = 1 - local_cosines(normalised, size, radius).nan_to_num()
    merger = _Merger(distances + _tie_breaks(size, radius, device), size, radius)
    remaining = torch.zeros(batch, 1, dtype=torch.long, device=device) + (tokens - count)
    for _ in range(math.ceil(math.log(count / tokens) / math.log(LEFT_PER_ROUND))):
        remaining = remaining - merger.merge_mutual_pairs(remaining)
    merger.merge_exactly(remaining)
    return merger.leaders()


class _Merger:
    def __init__(self, distances: Tensor, size: Size, radius: int) -> None:
        self.distances, self.size, self.radius = distances, size, radius
        self.neighbours = neighbour_index(size, radius, distances.device)
        self.cells = torch.arange(size[0] * size[1], device=distances.device)
        self.parents = self.cells.expand(distances.shape[0], -1)
        self.sizes = torch.ones_like(distances[..., 0])  # 0 once a group has joined another

    def merge_mutual_pairs(self, limit: Tensor) -> Tensor:
        """Merge the cheapest pairs that choose each other, at most `limit` (B, 1). Counts them."""
        cost, choice, partner = self._cheapest(self._costs())
        mutual = (partner.gather(1, partner) == self.cells) & (cost < _NEVER)
        sizes, partner_sizes = self.sizes, self.sizes.gather(1, partner)
        # The larger group keeps its cell, which stays nearer the middle of the two.
        keeps = mutual & (
            (sizes > partner_sizes) | ((sizes == partner_sizes) & (self.cells < partner))
        )
        # A dear pair waits as long as there are enough groups with cheaper partners.
        cheap = self._cheapest_cells(cost, cost < _NEVER, (CHEAP_PER_MERGE * limit).long())
        keeps = self._cheapest_cells(cost, keeps & cheap, limit)
        joins = mutual & keeps.gather(1, partner)

        self._average_distances(
            torch.where(keeps, partner_sizes / (sizes + partner_sizes), 0), choice, partner
        )
        self.sizes = torch.where(keeps, sizes + partner_sizes, sizes).masked_fill(joins, 0)
        self.parents = torch.where(joins, partner, self.parents)
        return keeps.sum(dim=1, keepdim=True)

    def merge_exactly(self, count: Tensor) -> None:
        """Make `count` (B, 1) more merges, whatever the image.

        Every group but the first is offered an earlier one, so the offers form a tree and any
        number of them can be taken.
        """
        costs = self._costs()
        cost, _, partner = self._cheapest(costs[..., : costs.shape[2] // 2])
        alive = self.sizes > 0
        rank = alive.long().cumsum(dim=1)
        by_rank = torch.zeros_like(rank).scatter(
            1, rank * alive % length(rank.shape[1]), self.parents
        )
        partner = torch.where(cost < _NEVER, partner, by_rank.gather(1, (rank - 1).clamp(min=0)))
        joins = self._cheapest_cells(cost, alive & (rank > 1), count)
        self.parents = torch.where(joins, partner, self.parents)

    def leaders(self) -> Tensor:
        leaders = self.parents
        for _ in range(MOST_HOPS if are_free() else math.ceil(math.log2(len(self.cells)))):
            leaders = leaders.gather(1, leaders)
        return leaders

    def _costs(self) -> Tensor:
        """Return distance x ab / (a + b) for sizes a and b, (B, N, K), or `_NEVER` and above."""
        inverse = torch.where(self.sizes > 0, 1 / self.sizes, -_NEVER)
        total = inverse[..., None] + at_neighbours(inverse, self.size, self.radius, -_NEVER)
        return self.distances / total.clamp(min=1 / _NEVER**2)

    def _cheapest(self, costs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each cell's least cost, and that neighbour's number and cell, each (B, N)."""
        cost, choice = costs.min(dim=2)
        return cost, choice, self.neighbours.gather(1, choice.t()).t()

    def _cheapest_cells(self, cost: Tensor, eligible: Tensor, count: Tensor) -> Tensor:
        """Mark up to `count` (B, 1) cheapest eligible cells. Ties go to the earlier cell."""
        # Scaled first: torch.onnx.export writes a broken file if one tensor is clamped twice.
        steps = torch.where(eligible, (cost * 2**20).clamp(0, 2**30).long(), 2**31)
        keys = steps * length(self.cells.shape[0]) + self.cells
        if is_tuned_cpu(keys):  # where `count` is free to read, and selecting beats sorting
            pairs = zip(F.pad(keys, (0, 1), value=2**62), count[:, 0].tolist(), strict=True)
            bounds = [row.kthvalue(min(most + 1, len(row))).values for row, most in pairs]
            return eligible & (keys < torch.stack(bounds)[:, None])
        limits = F.pad(keys.sort(dim=1).values, (0, 1), value=2**62)
        return eligible & (keys < limits.gather(1, count.clamp(max=length(keys.shape[1]))))

    def _average_distances(self, share: Tensor, choice: Tensor, partner: Tensor) -> None:
        """Move each growing group's distances towards its partner's, by the partner's `share`."""
        seen_from_partner = _shifted_stencils(self.radius, share.device)[choice]  # (B, N, K)
        partner_distances = take_rows(self.distances, partner).gather(2, seen_from_partner)
        # What the partner cannot see shows as its distance to itself, and is left as it is.
        change = (
            torch.where(partner_distances < _NEVER, partner_distances - self.distances, 0)
            * share[..., None]
        )
        change[..., change.shape[2] // 2] = 0
        mirror = _mirror_index(self.size, self.radius, share.device)
        self.distances = (
            self.distances + change + change.flatten(1).index_select(1, mirror).view_as(change)
        ).clamp(min=TIE_BREAK)


@large_shape_cache
def _tie_breaks(size: Size, radius: int, device: torch.device) -> Tensor:
    """Return small additions (N, K), equal from both ends, that pair up a blank image.

    Nearer partners come first, and then those that start at an even multiple of their distance.
    """
    down, across = offsets(radius, device)
    y = torch.arange(size[0], device=device)[:, None, None] + down.clamp(max=0)
    x = torch.arange(size[1], device=device)[:, None] + across.clamp(max=0)
    start = torch.where(across != 0, x // across.abs().clamp(min=1), y // down.abs().clamp(min=1))
    order = 1 + down**2 + across**2 + 0.5 * (down != 0) + 0.25 * (start % 2)
    return torch.where((down == 0) & (across == 0), 2 * _NEVER**2, TIE_BREAK * order).flatten(0, 1)


@shape_cache
def _shifted_stencils(radius: int, device: torch.device) -> Tensor:
    """Return which neighbour of neighbour i is neighbour j, (K, K); the middle one if none is."""
    down, across = (steps - steps[:, None] for steps in offsets(radius, device))
    in_reach = (down.abs() <= radius) & (across.abs() <= radius)
    return (down * (2 * radius + 1) + across) * in_reach + down.shape[0] // 2


@large_shape_cache
def _mirror_index(size: Size, radius: int, device: torch.device) -> Tensor:
    """Return where the flattened (N, K) table holds each pair from its other end."""
    neighbours = neighbour_index(size, radius, device)
    count = neighbours.shape[1]
    return (neighbours * count + torch.arange(count - 1, -1, -1, device=device)).flatten()
