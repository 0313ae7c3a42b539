"""The project's own blocks. They hold weights, under the official names, and little else."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks import swin, vit
from token_adapter.blocks.hooks import is_hooked, renew_weights
from token_adapter.blocks.mlp import feed_forward
from token_adapter.ops.linear import Dense, in_pieces, linear
from token_adapter.ops.windows import Size, relative_position_index


class PatchEmbedding(nn.Module):
    def __init__(self, patch: int, width: int, normalise: bool) -> None:
        super().__init__()
        self.patch = patch
        self.proj = nn.Conv2d(3, width, patch, stride=patch)
        self.norm = nn.LayerNorm(width) if normalise else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) to (B, H / patch, W / patch, C)."""
        side = self.patch
        images = F.pad(images, (0, -images.shape[3] % side, 0, -images.shape[2] % side))
        patches = images.unflatten(3, (-1, side)).unflatten(2, (-1, side))
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
        layer = Dense(self.proj.weight.flatten(1), self.proj.bias)
        tokens = in_pieces(lambda x: self.norm(linear(x, layer).float()), patches.flatten(1, 2))
        return tokens.unflatten(1, patches.shape[1:3])


class Mlp(nn.Sequential):
    fc1: nn.Linear
    fc2: nn.Linear

    def __init__(self, width: int, hidden: int) -> None:
        fc1, fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        super().__init__(OrderedDict(fc1=fc1, act=nn.GELU(), fc2=fc2))


class AttentionWeights(nn.Module):
    def __init__(self, width: int, qkv_bias: bool = True) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)


class WindowAttentionWeights(AttentionWeights):
    def __init__(self, width: int, heads: int, window: int, qkv_bias: bool) -> None:
        super().__init__(width, qkv_bias)
        self.relative_position_bias_table = nn.Parameter(
            0.02 * torch.randn((2 * window - 1) ** 2, heads)
        )
        # Never read. It keeps the state dict equal to the official one.
        index = relative_position_index((window, window), torch.device("cpu"))
        self.register_buffer("relative_position_index", index.clone())


def _parts(block: SwinBlock | VitBlock) -> dict[str, Any]:
    renew_weights(block.attn)
    return {
        "norm1": block.norm1,
        "qkv": block.attn.qkv,
        "projection": block.attn.proj,
        "norm2": block.norm2,
        "mlp": feed_forward(block.mlp),
        "whole": is_hooked(block.norm1, block.norm2, block.mlp),
    }


class SwinBlock(nn.Module):
    """A block whose window never shrinks, even on a grid that is smaller."""

    def __init__(
        self,
        width: int,
        heads: int,
        window: int,
        shifted: bool,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        scale: float | None = None,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self.window, self.shift = window, window // 2 if shifted else 0
        self.scale, self.drop_path = scale, drop_path
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttentionWeights(width, heads, window, qkv_bias)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, int(width * mlp_ratio))

    def view(self) -> swin.SwinView:
        return swin.SwinView(
            **_parts(self),
            bias_table=self.attn.relative_position_bias_table,
            window=(self.window, self.window),
            shift=(self.shift, self.shift),
            scale=self.scale,
            drop_path=self.drop_path if self.training else 0.0,
        )

    def forward(self, grid: Tensor) -> Tensor:
        """Map (B, H, W, C) to the same shape."""
        return swin.run_block(grid, self.view())


class VitBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attn = AttentionWeights(width)
        self.mlp = Mlp(width, 4 * width)

    def view(self) -> vit.VitView:
        return vit.VitView(**_parts(self), heads=self.heads)

    def forward(self, tokens: Tensor, size: Size) -> Tensor:
        """Map (B, T, C) to the same shape. Only a reduced span needs the grid's `size`."""
        return self.view().attend_among(tokens)


class StopsEarly(nn.Module):
    """A decoder that was trained to predict after each of its layers. `apply` says after which."""

    depth: int
    last_layer: int = 0  # from 1; 0 is all
