"""The one implementation of a block of SAM or ViTDet, which is windowed or global."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.blocks.view import View, in_grid_order
from token_adapter.ops.backend import is_tuned_cpu
from token_adapter.ops.global_attention import attend, by_head
from token_adapter.ops.relative_attention import (
    RelativePositions,
    attend_in_windows,
    attend_relative,
    line_codes,
)
from token_adapter.ops.rows import take_rows
from token_adapter.ops.window_attention import with_padding_row
from token_adapter.ops.windows import Size, Tiling, whole_grid
from token_adapter.reduction.groups import Groups

WINDOWS_AT_ONCE = 2  # on CPU, so that their relative positions' terms stay in cache


@dataclass(frozen=True, kw_only=True)
class MixedView(View):
    heads: int
    scale: float
    window: Size | None  # None in a global block
    positions: RelativePositions | None

    @property
    def tile(self) -> Size | None:
        return self.window

    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        qkv = self.before_attention(tokens)
        if self.window is None:
            q, k, v = by_head(qkv, 3, self.heads)
            return self.finish(tokens, self._globally(q, k, v, size))
        return self.finish(tokens, self._in_windows(qkv, size, window or self.window))

    def on_groups(self, tokens: Tensor, size: Size, groups: Groups) -> Tensor:
        """In a global block a group's query has its leader's position, and its key their mean."""
        qkv = self.before_attention(tokens)
        if self.window is not None:
            attended = self._in_windows(qkv, size, self.window, groups.of_token)
            return self.finish(tokens, groups.mean(attended).to(tokens.dtype))
        codes = groups.mean(line_codes(size, qkv.device).expand(qkv.shape[0], -1, -1))
        q, k, v = by_head(qkv, 3, self.heads)
        log_sizes = groups.sizes[..., 0].log()
        return self.finish(tokens, self._globally(q, k, v, size, groups.cells(), codes, log_sizes))

    def on_chosen(
        self, tokens: Tensor, size: Size, cells: Tensor, others: Sequence[Tensor]
    ) -> Tensor:
        qkv, chosen = self.before_attention(tokens), cells[:, : tokens.shape[1]]
        table = in_grid_order(qkv, cells, others)
        if self.window is not None:
            return self.finish(
                tokens, take_rows(self._in_windows(table, size, self.window), chosen)
            )
        q, (_, k, v) = by_head(qkv, 3, self.heads)[0], by_head(table, 3, self.heads)
        return self.finish(tokens, self._globally(q, k, v, size, chosen))

    def _globally(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        size: Size,
        cells: Tensor | None = None,
        key_codes: Tensor | None = None,
        key_bias: Tensor | None = None,
    ) -> Tensor:
        if self.positions is None:
            return attend(q, k, v, key_bias, self.scale)
        return attend_relative(
            q, k, v, self.positions, size, self.scale, cells, key_codes, key_bias
        )

    def _in_windows(
        self, qkv: Tensor, size: Size, window: Size, rows: Tensor | None = None
    ) -> Tensor:
        """Return (B, N, C). A cell reads the row of `qkv` that `rows` (B, N) names, if given."""
        windows, pieces = whole_grid(Tiling(size, window), qkv.device), []
        source = windows.source.expand(int(qkv.shape[0]), -1, -1)
        if rows is not None:
            source = F.pad(rows, (0, 1), value=int(qkv.shape[1]))[:, windows.source]
        if size[0] % window[0] or size[1] % window[1]:
            qkv = with_padding_row(qkv, self.qkv.bias)
        is_split = is_tuned_cpu(qkv) and self.positions is not None
        for sources in source.split(WINDOWS_AT_ONCE, dim=1) if is_split else [source]:
            slots = take_rows(qkv, sources.flatten(1)).view(-1, window[0] * window[1], qkv.shape[2])
            result = attend_in_windows(slots, self.heads, self.positions, window, self.scale)
            pieces.append(result.reshape(qkv.shape[0], -1, result.shape[2]))
        return take_rows(torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0], windows.slot)
