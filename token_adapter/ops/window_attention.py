"""Attention within Swin's windows, on a flat table of T tokens with C channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops import backend, self_check
from token_adapter.ops.backend import is_tuned_cpu
from token_adapter.ops.global_attention import by_head
from token_adapter.ops.rows import flat_index, sum_rows, take_rows
from token_adapter.ops.sizes import are_free, length
from token_adapter.ops.windows import (
    Run,
    Size,
    Tiling,
    grid_parts,
    relative_position_index,
    whole_grid,
)

GROUPED_PART_SLOTS = 576  # no matrix product needs them large, so they stay in the nearest cache


@dataclass(eq=False)
class WindowAttention:
    tiling: Tiling
    bias_table: Tensor  # ((2 wh - 1) * (2 ww - 1), heads)
    padding: Tensor | None = None  # (3 C,): the bias of q, k and v
    scale: float | None = None
    _biases: dict[int, Tensor] = field(default_factory=dict, init=False)  # by the kind of run

    def __call__(self, qkv: Tensor) -> Tensor:
        """Map (B, T, 3 C) to (B, T, C)."""
        if self._uses_kernel(qkv, grouped=False):
            return self.with_kernel(qkv, None)
        return self.with_pytorch(qkv, None)

    def sum_over_groups(self, qkv: Tensor, groups: Tensor) -> Tensor:
        """Give each token the `qkv` (B, M, 3 C) of its group, attend, and sum over each group.

        `groups` is (B, T). Returns (B, M, C) in float32.
        """
        if self._uses_kernel(qkv, grouped=True):
            return self.with_kernel(qkv, groups)
        if not is_tuned_cpu(qkv):
            return self.with_pytorch(qkv, groups)
        batch, count, width = qkv.shape
        total = torch.zeros(batch * count, width // 3)
        for part in grid_parts(self.tiling, max(1, GROUPED_PART_SLOTS // batch)):
            part_groups = groups[:, part.tokens]
            attended = self.in_part(part.runs, take_rows(qkv, part_groups))
            rows = flat_index(part_groups, batch, count)
            total.index_add_(0, rows, attended.flatten(0, 1).float())
        return total.view(batch, count, -1)

    def with_pytorch(self, qkv: Tensor, groups: Tensor | None) -> Tensor:
        tokens = qkv if groups is None else take_rows(qkv, groups)
        windows, bias = whole_grid(self.tiling, qkv.device), self.position_bias()
        batch, (_, heads, slots, _) = qkv.shape[0], map(int, bias.shape)
        if are_free() or windows.source.numel() > tokens.shape[1]:
            tokens = with_padding_row(tokens, self.padding)
        tokens, outputs = take_rows(tokens, windows.source.flatten()), []
        lengths = [run.windows * slots for run in windows.runs]
        pieces = tokens.split(lengths, dim=1) if len(lengths) > 1 else [tokens]
        for run, piece in zip(windows.runs, pieces, strict=True):
            q, k, v = piece.reshape(batch * run.windows, slots, 3, heads, -1).permute(2, 0, 3, 1, 4)
            mask = (bias if run.mask is None else bias + run.mask).to(qkv.dtype)
            attended = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
            outputs.append(attended.transpose(1, 2).reshape(batch, run.windows * slots, -1))
        result = take_rows(torch.cat(outputs, dim=1), windows.slot)
        return result if groups is None else sum_rows(result.float(), groups, length(qkv.shape[1]))

    def with_kernel(self, qkv: Tensor, groups: Tensor | None) -> Tensor:
        from token_adapter.ops.kernels import window_attention as kernel

        launch = kernel.operator if backend.needs_operator() else kernel.launch
        grid, window, shift = (list(pair) for pair in self.tiling[:3])
        table = self.bias_table.t().contiguous()  # as the kernel reads it
        tensors = qkv, self.padding, table.t(), groups
        return launch(*tensors, grid, window, shift, self.tiling.rolls_first, self.scale)

    def _uses_kernel(self, qkv: Tensor, grouped: bool) -> bool:
        heads, tiling = self.bias_table.shape[1], self.tiling
        shape = heads, qkv.shape[2] // (3 * heads), tiling.window, tiling.rolls_first, grouped
        form = qkv.dtype, qkv.device, *shape
        return self_check.uses_kernel("window attention", probe_kernel, qkv, *form)

    def position_bias(self) -> Tensor:
        """Return (1, heads, S, S)."""
        index = relative_position_index(self.tiling.window, self.bias_table.device)
        table = self.bias_table.t().contiguous()
        return table.index_select(1, index.flatten()).view(1, -1, *index.shape)

    def in_part(self, runs: Sequence[Run], qkv: Tensor) -> Tensor:
        """Map the tokens of a part from (B, t, 3 C) to (B, t, C), where they lie. For a CPU.

        Padding has no query. Its keys and values are all alike, so a single key stands for them,
        with a bias that gives it their summed weight.
        """
        outputs, start = [], 0
        for run in runs:
            if run.kind not in self._biases:
                self._biases[run.kind] = self._bias_of(run).to(qkv.dtype)
            bias = self._biases[run.kind]
            _, heads, count, _ = bias.shape
            piece = qkv[:, start : start + run.windows * count].reshape(-1, count, qkv.shape[2])
            start += run.windows * count
            if run.filled is not None:
                piece = with_padding_row(piece, self.padding)
            q, k, v = by_head(piece, 3, heads)
            attended = F.scaled_dot_product_attention(q[:, :, :count], k, v, bias, scale=self.scale)
            outputs.append(attended.transpose(1, 2).reshape(len(qkv), run.windows * count, -1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    @cached_property
    def _position_bias(self) -> Tensor:
        return self.position_bias()

    def _bias_of(self, run: Run) -> Tensor:
        """Return (1, heads, S, S), or (1, heads, n, n + 1) for windows with only n tokens."""
        if run.filled is None:
            return self._position_bias if run.mask is None else self._position_bias + run.mask
        rows = self._position_bias.index_select(2, run.filled[0])
        if run.mask is not None:
            rows += run.mask.index_select(2, run.filled[0])
        of_tokens, of_padding = (
            rows.gather(3, slots.expand(*rows.shape[:3], -1)) for slots in run.filled
        )
        # This is logsumexp, which is ten times slower where masked weights are denormal.
        largest = of_padding.amax(dim=3, keepdim=True)
        summed = of_padding.sub_(largest).clamp_(min=-80).exp_().sum(dim=3, keepdim=True)
        return torch.cat([of_tokens, summed.log_().add_(largest)], dim=3)


def with_padding_row(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """Append the q, k and v of padding to (B, T, 3 C): zero after the norm, so just the bias."""
    row = qkv.new_zeros(qkv.shape[2]) if bias is None else bias.to(qkv.dtype)
    return torch.cat([qkv, row.expand(qkv.shape[0], 1, -1)], dim=1)


def probe_kernel(
    dtype: torch.dtype,
    device: torch.device,
    heads: int,
    depth: int,
    window: Size,
    rolls_first: bool,
    grouped: bool,
) -> tuple[Tensor, Tensor]:
    """Run the kernel and PyTorch on a small grid that is both shifted and padded."""
    random, (height, width) = self_check.random_source(device), window
    tiling = Tiling((height + 2, width + 1), window, (height // 2, width // 2), rolls_first)
    tokens = tiling.grid[0] * tiling.grid[1]
    rows = tokens // 2 if grouped else tokens
    groups = random(2, tokens).argsort(dim=1) % rows if grouped else None
    table = random((2 * height - 1) * (2 * width - 1), heads)
    attention = WindowAttention(tiling, table, random(3 * heads * depth).to(dtype))
    qkv = random(2, rows, 3 * heads * depth).to(dtype)
    return attention.with_kernel(qkv, groups), attention.with_pytorch(qkv.float(), groups)
