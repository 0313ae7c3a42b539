"""Deformable attention, for any module that has the original's parameter names.

Shapes are those of `ops/deformable.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from token_adapter.ops.canvas import Canvas
from token_adapter.ops.deformable import KernelSampler, Sampler, make_sampler, point_weights
from token_adapter.ops.levels import Levels, point_levels
from token_adapter.ops.linear import Dense, linear


class BoundAttention:
    """Deformable attention over fixed values, to be called on any share of the queries."""

    def __init__(
        self,
        module: Any,
        tokens: Tensor,
        levels: Levels,
        queries: int,
        padding: Tensor | None = None,
        canvas: Canvas | None = None,
    ) -> None:
        """Prepare to attend to `tokens` (B, S, C), for `queries` queries in all.

        Values are zero where `padding` (B, S) is true. A `canvas` for these levels is painted over.
        """
        self.heads, self.points, self.levels = module.n_heads, module.n_points, levels
        self.output = module.output_proj
        self.sampler: Sampler | KernelSampler
        if canvas is None:
            self.sampler = make_sampler(
                tokens, module.value_proj, levels, self.heads, self.points, queries, padding
            )
        else:
            canvas.paint(tokens, module.value_proj, padding)
            self.sampler = canvas.sample
        offsets, logits = module.sampling_offsets, module.attention_weights
        # One product gives all x offsets, all y offsets and all logits, each contiguous.
        self.offsets_and_logits = Dense(
            torch.cat([offsets.weight[0::2], offsets.weight[1::2], logits.weight]),
            torch.cat([offsets.bias[0::2], offsets.bias[1::2], logits.bias]),
            (offsets, logits),
        )

    def __call__(self, queries: Tensor, references: Tensor) -> Tensor:
        """Map queries (B, Q, C) to their update.

        References are relative centres (B, Q, 2), for offsets in pixels of each level, or boxes
        (B, Q, 4), for offsets in 1 / (2 P) of the box. As (B, Q, L, 2 or 4) they differ by level.
        """
        offsets, is_shared = linear(queries, self.offsets_and_logits), references.dim() == 3
        if isinstance(self.sampler, KernelSampler):
            return linear(self.sampler.from_offsets(offsets, references), self.output)
        x, y, logits = offsets.float().unflatten(2, (3, self.heads, -1)).unbind(dim=2)
        if is_shared:
            box = references[..., None, None].unbind(dim=2)
        else:  # each (B, Q, 1, L P)
            by_point = (
                references.float().transpose(2, 3)[..., None].expand(-1, -1, -1, -1, self.points)
            )
            box = by_point.flatten(3).split(1, dim=2)
        heights, widths, _ = point_levels(self.levels, self.heads, self.points, x.device).float()
        if len(box) == 2:
            x, y = torch.addcmul(x, box[0], widths), torch.addcmul(y, box[1], heights)
        else:
            x = torch.addcmul(box[0], x, box[2] / (2 * self.points)) * widths
            y = torch.addcmul(box[1], y, box[3] / (2 * self.points)) * heights
        return linear(self.sampler(x, y, point_weights(logits)), self.output)
