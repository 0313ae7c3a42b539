"""Attention with the decomposed relative positions of SAM and ViTDet.

A query's logit gains its products with two embeddings: of the rows down to the key, and of the
columns across. Those are two short vectors per query, so no bias of all pairs is ever needed.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import shape_cache, uses_onednn
from token_adapter.ops.global_attention import attend, by_head, head_by_head
from token_adapter.ops.windows import Size


class RelativePositions(NamedTuple):
    """Embeddings by distance, each (2 lines - 1, D). They are resized to the grid in use."""

    rows: Tensor
    columns: Tensor

    def terms(self, q: Tensor, size: Size, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return what queries (B, heads, Q, D) add by a key's row (.., h) and column (.., w).

        The queries lie at `cells` (B, Q), or else fill the grid.
        """
        if cells is None:
            cells = torch.arange(size[0] * size[1], device=q.device)[None]
        terms = []
        coordinates = cells // size[1], cells % size[1]
        for table, lines, query_lines in zip(self, size, coordinates, strict=True):
            if table.shape[0] != 2 * lines - 1:
                table = F.interpolate(table.t()[None].float(), 2 * lines - 1, mode="linear")[0].t()
            distances = query_lines[:, None, :, None] + torch.arange(
                lines - 1, -1, -1, device=q.device
            )
            products = q @ table.t().to(q.dtype)
            terms.append(products.gather(3, distances.expand(*q.shape[:3], -1)))
        return terms[0], terms[1]


@shape_cache
def line_codes(size: Size, device: torch.device) -> Tensor:
    """Mark each cell's row and column, (1, N, h + w)."""
    rows, columns = (torch.eye(lines, device=device) for lines in size)
    codes = rows[:, None].expand(-1, size[1], -1), columns.expand(size[0], -1, -1)
    return torch.cat(codes, dim=2).flatten(0, 1)[None]


def attend_relative(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: RelativePositions,
    size: Size,
    scale: float,
    cells: Tensor | None = None,
    key_codes: Tensor | None = None,
    key_bias: Tensor | None = None,
) -> Tensor:
    """Like `attend`. Keys that do not fill the grid need `key_codes`, as `line_codes` has them."""
    terms = positions.terms(q, size, cells)
    if key_codes is None:
        if uses_onednn(v):
            return head_by_head(q, k, v, key_bias, scale, terms)
        key_codes = line_codes(size, q.device)
    # The terms ride in further channels, whose product with the codes picks the right two.
    spare = q.new_zeros(*q.shape[:3], -(int(q.shape[3]) + sum(size)) % 8)  # CUDA's alignment
    codes = F.pad(key_codes, (0, int(spare.shape[3]))).to(k.dtype)[:, None].expand(*k.shape[:3], -1)
    q = torch.cat([q * scale, *terms, spare], dim=3)
    return attend(q, torch.cat([k, codes], dim=3), v, key_bias, 1.0)


def attend_in_windows(
    qkv: Tensor, heads: int, positions: RelativePositions | None, window: Size, scale: float
) -> Tensor:
    """Map whole windows (n, S, 3 C) to (n, S, C)."""
    q, k, v = by_head(qkv, 3, heads)
    mask = None
    if positions is not None:
        if not uses_onednn(qkv):
            return attend_relative(q, k, v, positions, window, scale)
        down, across = positions.terms(q, window, None)
        mask = (down[..., None] + across[..., None, :]).flatten(3)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)
