"""Each token's neighbourhood on the grid, and its similarity to the tokens in it.

Shapes: N tokens, each with K = (2 radius + 1) ** 2 neighbours in raster order, itself in the
middle. So if b is neighbour k of a, then a is neighbour K - 1 - k of b.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import is_recording, is_tuned_cpu, large_shape_cache, shape_cache
from token_adapter.ops.linear import in_pieces
from token_adapter.ops.rows import take_rows
from token_adapter.ops.windows import Size

TILE = 6  # side of the tiles that are each compared with their surroundings in one product


def offsets(radius: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the rows down and the columns across to each neighbour, each (K,)."""
    steps = torch.arange(-radius, radius + 1, device=device)
    down, across = torch.broadcast_tensors(steps[:, None], steps)
    return down.flatten(), across.flatten()


@large_shape_cache
def neighbour_index(size: Size, radius: int, device: torch.device) -> Tensor:
    """Return (N, K). A neighbour outside the grid is replaced by the token itself."""
    down, across = offsets(radius, device)
    y = torch.arange(size[0], device=device)[:, None, None] + down
    x = torch.arange(size[1], device=device)[:, None] + across
    inside = (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
    cells = torch.arange(size[0] * size[1], device=device).view(*size, 1)
    return torch.where(inside, y * size[1] + x, cells).flatten(0, 1)


def normalise(tokens: Tensor) -> Tensor:
    """Layer-normalise (B, N, C) and take away each image's mean, in float32.

    Some tokens grow very large, and all share a component that says nothing about them.
    """
    normed = F.layer_norm(tokens.float(), (int(tokens.shape[2]),))
    mean = normed.mean(dim=1, keepdim=True)
    return normed.sub_(mean) if is_tuned_cpu(normed) else normed - mean


def local_cosines(tokens: Tensor, size: Size, radius: int) -> Tensor:
    """Map (B, N, C) to each token's cosine with its neighbours, (B, N, K)."""
    inner, outer, stencil, order = _tiles(size, radius, tokens.device)
    batch = tokens.shape[0]

    def compare(inner: Tensor, outer: Tensor) -> Tensor:
        queries, keys = (
            take_rows(tokens, index[0].flatten()).unflatten(1, index.shape[1:])
            for index in (inner, outer)
        )
        return (queries @ keys.transpose(2, 3)).flatten(2).index_select(2, stencil)

    tiles = in_pieces(compare, inner.expand(batch, -1, -1), outer.expand(batch, -1, -1), rows=16)
    products = take_rows(tiles.view(batch, -1, (2 * radius + 1) ** 2), order)
    # A floor on the length keeps the rounding noise of a blank image from looking like content.
    inverse = products[..., products.shape[2] // 2].clamp(min=1e-4).rsqrt()
    return products * inverse[..., None] * at_neighbours(inverse, size, radius)


def at_neighbours(values: Tensor, size: Size, radius: int, outside: float = 0.0) -> Tensor:
    """Map one value per token (B, N) to those of its neighbours (B, N, K)."""
    padded = F.pad(values.unflatten(1, size), (radius,) * 4, value=outside)
    side = 2 * radius + 1
    if is_recording():  # ONNX has no `unfold` of its own
        down, across = offsets(radius, values.device)
        y = torch.arange(size[0], device=values.device)[:, None, None] + radius + down
        x = torch.arange(size[1], device=values.device)[:, None] + radius + across
        return padded.flatten(1)[:, (y * padded.shape[2] + x).flatten(0, 1)]
    return padded.unfold(1, side, 1).unfold(2, side, 1).reshape(*values.shape, side * side)


@shape_cache
def _tiles(size: Size, radius: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each tile's tokens, those around it, the pairs that are neighbours, and the order."""
    counts = [-(-lines // TILE) for lines in size]

    def cover(margin: int) -> Tensor:
        within = torch.arange(-margin, TILE + margin, device=device)
        y, x = (
            (TILE * torch.arange(count, device=device)[:, None] + within).clamp(0, lines - 1)
            for count, lines in zip(counts, size, strict=True)
        )
        return (y[:, None, :, None] * size[1] + x[None, :, None, :]).flatten(2).flatten(0, 1)

    side, (down, across) = TILE + 2 * radius, offsets(radius, device)
    cell = torch.arange(TILE * TILE, device=device)[:, None]
    around = (cell // TILE + radius + down) * side + cell % TILE + radius + across
    y, x = torch.arange(size[0], device=device)[:, None], torch.arange(size[1], device=device)
    order = (y // TILE * counts[1] + x // TILE) * TILE**2 + y % TILE * TILE + x % TILE
    return cover(0), cover(radius), (cell * side**2 + around).flatten(), order.flatten()
