"""Attention within Swin's windows, on a flat table of T tokens with C channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops import backend, self_check
from token_adapter.ops.backend import is_tuned_cpu
from token_adapter.ops.rows import flat_index, sum_rows, take_rows
from token_adapter.ops.sizes import are_free, length
from token_adapter.ops.windows import (
    Run,
    Size,
    Tiling,
    Windows,
    any_grid,
    grid_parts,
    relative_position_index,
    whole_grid,
)

GROUPED_PART_SLOTS = 576  # no matrix product needs them large, so they stay in the nearest cache


@dataclass(eq=False)
class WindowAttention:
    tiling: Tiling
    bias_table: Tensor  # ((2 wh - 1) * (2 ww - 1), heads)
    # Padding is zero after the first norm, so its q, k and v are the projection's bias, (3 C,).
    padding: Tensor | None = None
    scale: float | None = None
    _runs: RunAttention | None = field(default=None, init=False)  # serves all parts of the grid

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
        total, bias = torch.zeros(batch * count, width // 3), self.position_bias()
        for part in grid_parts(self.tiling, max(1, GROUPED_PART_SLOTS // batch)):
            part_groups = groups[:, part.tokens]
            attended = self.within(part.windows, take_rows(qkv, part_groups), bias)
            rows = flat_index(part_groups, batch, count)
            total.index_add_(0, rows, attended.flatten(0, 1).float())
        return total.view(batch, count, -1)

    def with_pytorch(self, qkv: Tensor, groups: Tensor | None) -> Tensor:
        tokens = qkv if groups is None else take_rows(qkv, groups)
        windows = (any_grid if are_free() else whole_grid)(self.tiling, qkv.device)
        attended = self.within(windows, tokens, self.position_bias())
        return (
            attended if groups is None else sum_rows(attended.float(), groups, length(qkv.shape[1]))
        )

    def with_kernel(self, qkv: Tensor, groups: Tensor | None) -> Tensor:
        from token_adapter.ops.kernels import window_attention as kernel

        launch = kernel.operator if backend.needs_operator() else kernel.launch
        grid, window, shift = (list(pair) for pair in self.tiling[:3])
        by_head = self.bias_table.t().contiguous()  # as the kernel reads it
        tensors = qkv, self.padding, by_head.t(), groups
        return launch(*tensors, grid, window, shift, self.tiling.rolls_first, self.scale)

    def _uses_kernel(self, qkv: Tensor, grouped: bool) -> bool:
        heads, tiling = self.bias_table.shape[1], self.tiling
        form = heads, qkv.shape[2] // (3 * heads), tiling.window, tiling.rolls_first, grouped
        chosen = backend.wants_triton(qkv) and _kernel_passes(qkv.dtype, qkv.device, *form)
        backend.note("window attention", "Triton" if chosen else "PyTorch")
        return chosen

    def position_bias(self) -> Tensor:
        """Return (heads, S, S)."""
        index = relative_position_index(self.tiling.window, self.bias_table.device)
        by_head = self.bias_table.t().contiguous()
        return by_head.index_select(1, index.flatten()).view(-1, *index.shape)

    def within(self, windows: Windows, qkv: Tensor, bias: Tensor) -> Tensor:
        """Attend in some `windows`, given the `qkv` of just their tokens and the position bias."""
        if windows.by_window:
            if self._runs is None or self._runs.bias is not bias:
                self._runs = RunAttention(bias, self.padding, self.scale)
            return self._runs(windows.runs, qkv)
        batch, tokens, width = qkv.shape
        heads, slots, _ = map(int, bias.shape)
        if not windows.in_order:
            if are_free() or windows.source.numel() > tokens:
                row = qkv.new_zeros(width) if self.padding is None else self.padding.to(qkv.dtype)
                qkv = torch.cat([qkv, row.expand(batch, 1, width)], dim=1)
            qkv = take_rows(qkv, windows.source.flatten())

        outputs = []
        lengths = [run.windows * slots for run in windows.runs]
        pieces = qkv.split(lengths, dim=1) if len(lengths) > 1 else [qkv]
        for run, piece in zip(windows.runs, pieces, strict=True):
            q, k, v = piece.reshape(batch * run.windows, slots, 3, heads, -1).permute(2, 0, 3, 1, 4)
            mask = (bias if run.mask is None else bias + run.mask).to(qkv.dtype)
            mask = mask if mask.dim() == 4 else mask[None]
            attended = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
            outputs.append(attended.transpose(1, 2).reshape(batch, run.windows * slots, -1))
        result = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return result if windows.in_order else take_rows(result, windows.slot)


@torch.compiler.assume_constant_result
def _kernel_passes(dtype: torch.dtype, *form: Any) -> bool:
    return self_check.passes("window attention", probe_kernel, dtype, *form)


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


class RunAttention:
    """One block's attention on a CPU, given its position `bias` (heads, S, S) and `padding` (3 C,).

    It reads its tokens where they lie. Padding has no query. Its keys and values are all alike, so
    a single key stands for them, with a bias that gives it their summed weight.
    """

    def __init__(self, bias: Tensor, padding: Tensor | None, scale: float | None) -> None:
        self.bias, self.padding, self.scale = bias, padding, scale
        self._biases: dict[int, Tensor] = {}

    def __call__(self, runs: Sequence[Run], qkv: Tensor) -> Tensor:
        """Map the tokens of `runs`, window by window, from (B, t, 3 C) to (B, t, C)."""
        (batch, _, width), (heads, slots, _) = qkv.shape, self.bias.shape
        outputs, start = [], 0
        for run in runs:
            count = slots if run.filled is None else len(run.filled[0])
            piece = qkv[:, start : start + run.windows * count].reshape(-1, count, width)
            start += run.windows * count
            if run.filled is not None:
                row = qkv.new_zeros(width) if self.padding is None else self.padding.to(qkv.dtype)
                piece = torch.cat([piece, row.expand(len(piece), 1, width)], dim=1)
            q, k, v = piece.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            if run.kind not in self._biases:
                self._biases[run.kind] = self._bias_of(run).to(qkv.dtype)[None]
            bias = self._biases[run.kind]
            attended = F.scaled_dot_product_attention(q[:, :, :count], k, v, bias, scale=self.scale)
            outputs.append(attended.transpose(1, 2).reshape(batch, run.windows * count, -1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _bias_of(self, run: Run) -> Tensor:
        """Return (heads, S, S), or (heads, n, n + 1) for windows with n tokens and some padding."""
        if run.filled is None:
            return self.bias if run.mask is None else self.bias + run.mask
        tokens = run.filled[0]
        rows = self.bias.index_select(1, tokens)
        if run.mask is not None:
            rows += run.mask[tokens]
        of_tokens, of_padding = (
            rows.gather(2, slots.expand(*rows.shape[:2], -1)) for slots in run.filled
        )
        # This is logsumexp, which is ten times slower where masked weights are denormal.
        largest = of_padding.amax(dim=2, keepdim=True)
        summed = of_padding.sub_(largest).clamp_(min=-80).exp_().sum(dim=2, keepdim=True)
        return torch.cat([of_tokens, summed.log_().add_(largest)], dim=2)
