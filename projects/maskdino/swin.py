"""The Swin backbone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from token_adapter.blocks.modules import PatchEmbedding, SwinBlock
from token_adapter.blocks.span import SpanState
from token_adapter.ops.linear import Dense, in_pieces, linear
from token_adapter.ops.norms import layer_norm
from token_adapter.ops.sizes import are_free, length
from token_adapter.patch.forwards import spans_in


class PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)
        self.norm = nn.LayerNorm(4 * width)

    def forward(self, grid: Tensor) -> Tensor:
        """Map (B, H, W, C) to (B, H / 2, W / 2, 2 C)."""
        if are_free() or grid.shape[1] % 2 or grid.shape[2] % 2:
            grid = F.pad(grid, (0, 0, 0, grid.shape[2] % 2, 0, grid.shape[1] % 2))
        # The weights expect each 2 x 2 cell column by column.
        cells = grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
        reduction = Dense(self.reduction.weight)  # never int8: the whole stream passes through it

        def merge(rows: Tensor) -> Tensor:
            normalised = layer_norm(rows.flatten(3), self.norm, read_as=reduction.weight.dtype)
            return linear(normalised, reduction).float()

        return in_pieces(merge, cells, rows=8)


class Stage(nn.Module):
    def __init__(self, blocks: Sequence[SwinBlock], downsample: PatchMerging | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample

    def forward(self, grid: Tensor, run: Callable[..., Any]) -> Tensor:
        """Map (B, H, W, C) to the same shape. `run(function, *arguments)` calls each block."""
        blocks: list[Any] = list(self.blocks)
        size, done = (length(grid.shape[1]), length(grid.shape[2])), 0
        for bound in spans_in(blocks):
            if bound.has_hooks():  # they must see each block's tokens, as in another library
                continue
            for block in blocks[done : bound.span.l_b]:  # L_b blocks on all the tokens
                grid = run(block, grid)
            views = [block.view() for block in blocks[bound.span.l_b : bound.span.end]]
            state = bound.inject(grid.flatten(1, 2), size, views)
            for view in views:  # L_m blocks on fewer
                state = run(SpanState.through, state, view)
            grid, done = bound.eject(state).unflatten(1, size), bound.span.end
        for block in blocks[done:]:  # L_a blocks on all again
            grid = run(block, grid)
        return grid


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Swin(nn.Module):
    """Swin as dense-prediction models use it. The defaults are Swin-T."""

    def __init__(
        self,
        embed_dim: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        num_heads: Sequence[int] = (3, 6, 12, 24),
        window_size: int = 7,
        *,
        patch_size: int = 4,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        drop_path_rate: float = 0.0,
        patch_norm: bool = True,
        ape: bool = False,
        pretrain_img_size: int = 224,
        use_checkpoint: bool = False,
    ) -> None:
        super().__init__()
        self.use_checkpoint = use_checkpoint
        self.channels = {f"res{i + 2}": embed_dim * 2**i for i in range(len(depths))}
        self.strides = {name: patch_size * 2**i for i, name in enumerate(self.channels)}
        self.patch_embed = PatchEmbedding(patch_size, embed_dim, patch_norm)
        side = pretrain_img_size // patch_size
        self.absolute_pos_embed = (
            nn.Parameter(0.02 * torch.randn(1, embed_dim, side, side)) if ape else None
        )
        rates = iter(torch.linspace(0, drop_path_rate, sum(depths)).tolist())
        stages = []
        for index, (depth, heads) in enumerate(zip(depths, num_heads, strict=True)):
            width = embed_dim * 2**index
            blocks = [
                SwinBlock(
                    width,
                    heads,
                    window_size,
                    i % 2 == 1,
                    mlp_ratio,
                    qkv_bias,
                    qk_scale,
                    next(rates),
                )
                for i in range(depth)
            ]
            stages.append(Stage(blocks, PatchMerging(width) if index + 1 < len(depths) else None))
        self.layers = nn.ModuleList(stages)
        for index, width in enumerate(self.channels.values()):
            self.add_module(f"norm{index}", nn.LayerNorm(width))

    def low_precision_parts(self, precision: str) -> list[nn.Module]:
        return [self]

    def parts(self) -> list[list[nn.Module]]:
        """Return the stem and each stage, for freezing."""
        stages = [[stage, getattr(self, f"norm{i}")] for i, stage in enumerate(self.layers)]
        return [[self.patch_embed], *stages]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalised (B, 3, H, W) to `res2` ... `res5`, each (B, C, h, w), channels last."""
        grid = self.patch_embed(images)
        if self.absolute_pos_embed is not None:
            position = F.interpolate(self.absolute_pos_embed, grid.shape[1:3], mode="bicubic")
            grid = grid + position.permute(0, 2, 3, 1)
        recompute = self.use_checkpoint and torch.is_grad_enabled()
        features = {}
        for index, (name, stage) in enumerate(zip(self.channels, self.layers, strict=True)):
            assert isinstance(stage, Stage)
            grid = stage(grid, partial(checkpoint, use_reentrant=False) if recompute else _call)
            features[name] = getattr(self, f"norm{index}")(grid).permute(0, 3, 1, 2)
            if stage.downsample is not None:
                grid = stage.downsample(grid)
        return features
