"""Window attention on a CPU that reads its tokens where they lie, and spends nothing on padding.

Padding asks no query. Its keys and values are all alike, so one stands for them, with a bias that
gives it their summed weight.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.windows import Run


class RunAttention:
    """One block's attention, given its position `bias` (heads, S, S) and `padding` (3 C,)."""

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
        own, padded = (rows.gather(2, slots.expand(*rows.shape[:2], -1)) for slots in run.filled)
        return torch.cat([own, padded.logsumexp(dim=2, keepdim=True)], dim=2)
