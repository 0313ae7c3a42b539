"""Segmenter's ViT."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.modules import PatchEmbedding, VitBlock
from token_adapter.blocks.span import SpanState
from token_adapter.ops.windows import Size
from token_adapter.patch.forwards import spans_in
from token_adapter.reduction.shrunk import Shrunk


class Vit(nn.Module):
    """The defaults are ViT-L/16 at 640."""

    def __init__(
        self,
        image_size: Size = (640, 640),
        patch: int = 16,
        width: int = 1024,
        depth: int = 24,
        heads: int = 16,
        distilled: bool = False,
    ) -> None:
        super().__init__()
        self.patch, self.width, self.prefixed = patch, width, 1 + distilled
        self.trained_grid = image_size[0] // patch, image_size[1] // patch
        positions = self.prefixed + self.trained_grid[0] * self.trained_grid[1]
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.dist_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if distilled else None
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, positions, width))
        self.patch_embed = PatchEmbedding(patch, width, normalise=False)
        self.blocks = nn.ModuleList(VitBlock(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor, keep_reduced: bool = False) -> Tensor | Shrunk:
        """Map normalised (B, 3, H, W) to tokens (B, P + h * w, C), the prefix tokens first.

        With `keep_reduced`, a span that reaches the last block is returned unrestored.
        """
        grid = self.patch_embed(images)
        size = int(grid.shape[1]), int(grid.shape[2])
        prefix = [token for token in (self.cls_token, self.dist_token) if token is not None]
        parts = [*(token.expand(grid.shape[0], -1, -1) for token in prefix), grid.flatten(1, 2)]
        tokens = torch.cat(parts, dim=1) + self._positions(size)
        blocks: list[Any] = list(self.blocks)
        last = [
            bound for bound in spans_in(blocks) if keep_reduced and bound.span.end == len(blocks)
        ]
        for block in blocks[: last[0].span.l_b if last else None]:
            tokens = block(tokens, size)
        if not last:
            return self.norm(tokens)
        views = [block.view() for block in blocks[last[0].span.l_b :]]
        shrunk = reduce(SpanState.through, views, last[0].inject(tokens, size, views)).shrunk
        return replace(shrunk, tokens=self.norm(shrunk.tokens))

    def grid_size(self, images: Tensor) -> Size:
        return -(-int(images.shape[2]) // self.patch), -(-int(images.shape[3]) // self.patch)

    def _positions(self, size: Size) -> Tensor:
        # As in the original, a grid of another shape but the same count is not resized.
        if size[0] * size[1] == self.trained_grid[0] * self.trained_grid[1]:
            return self.pos_embed
        grid = self.pos_embed[:, self.prefixed :].unflatten(1, self.trained_grid)
        grid = F.interpolate(grid.permute(0, 3, 1, 2), size, mode="bilinear")
        return torch.cat([self.pos_embed[:, : self.prefixed], grid.flatten(2).transpose(1, 2)], 1)
