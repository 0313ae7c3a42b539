"""From backbone features to the encoder's memory and the per-pixel mask embedding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import without_autocast
from token_adapter.ops.levels import Levels, stack_levels
from token_adapter.ops.linear import convolve
from token_adapter.ops.norms import group_norm
from token_adapter.projects.maskdino.encoder import DeformableEncoder

NORM_GROUPS = 32


class Encoded(NamedTuple):
    """On a GPU, both tensors keep a half precision."""

    memory: Tensor  # (B, S, C)
    levels: Levels  # in the encoder's order
    mask_features: Tensor  # (B, H / 4, W / 4, M)


class _Projection(nn.Sequential):
    def __init__(self, source: int, target: int, kernel: int = 1, stride: int = 1) -> None:
        conv = nn.Conv2d(source, target, kernel, stride, padding=kernel // 2)
        nn.init.xavier_uniform_(conv.weight)
        assert conv.bias is not None
        nn.init.zeros_(conv.bias)
        super().__init__(conv, nn.GroupNorm(NORM_GROUPS, target))

    def forward(self, grid: Tensor) -> Tensor:
        conv, norm = self
        assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.GroupNorm)
        return _convolve_and_normalise(grid, conv, norm)


class _FpnConv(nn.Conv2d):
    def __init__(self, source: int, target: int, kernel: int) -> None:
        super().__init__(source, target, kernel, padding=kernel // 2, bias=False)
        self.norm = nn.GroupNorm(NORM_GROUPS, target)


def _convolve_and_normalise(grid: Tensor, conv: nn.Conv2d, norm: nn.GroupNorm) -> Tensor:
    return group_norm(convolve(grid, conv), norm)


class PixelDecoder(nn.Module):
    def __init__(
        self,
        channels: Mapping[str, int],
        encoder_features: Sequence[str] = ("res2", "res3", "res4", "res5"),
        *,
        extra_levels: int = 1,
        finest_first: bool = True,
        width: int = 256,
        hidden: int = 2048,
        heads: int = 8,
        depth: int = 6,
        mask_width: int = 256,
        dropout: float = 0.0,
    ) -> None:
        """`channels` lists the backbone features, finest first. The defaults are Swin-L's head."""
        super().__init__()
        self.lateral = next(iter(channels))
        names = [name for name in channels if name in encoder_features]
        self.coarsest, self.finest_first = names[-1], finest_first
        self.names = names if finest_first else names[::-1]
        self.input_proj = nn.ModuleList(_Projection(channels[name], width) for name in self.names)
        for index in range(extra_levels):
            source = width if index else channels[self.coarsest]
            self.input_proj.append(_Projection(source, width, kernel=3, stride=2))
        levels = len(self.input_proj)
        self.transformer = DeformableEncoder(width, hidden, heads, levels, depth, dropout)
        self.mask_features = nn.Conv2d(width, mask_width, 1)
        self.adapter_1 = _FpnConv(channels[self.lateral], width, 1)
        self.layer_1 = _FpnConv(width, width, 3)
        for conv in (self.mask_features, self.adapter_1, self.layer_1):
            nn.init.kaiming_uniform_(conv.weight, a=1)
        assert self.mask_features.bias is not None
        nn.init.zeros_(self.mask_features.bias)

    def forward(self, features: Mapping[str, Tensor]) -> Encoded:
        """As in the original, autocast does not reach this part."""
        with without_autocast(features[self.lateral]):
            return self._encode(features)

    def _encode(self, features: Mapping[str, Tensor]) -> Encoded:
        dtype = self.mask_features.weight.dtype  # cast once, since two layers read some of them
        grids = {name: feature.permute(0, 2, 3, 1).to(dtype) for name, feature in features.items()}
        tokens, levels = self._project(grids)
        memory = self.transformer(tokens, levels, self._position_levels(levels))

        lateral = _convolve_and_normalise(grids[self.lateral], self.adapter_1, self.adapter_1.norm)
        finest = levels[0 if self.finest_first else -1].grid(memory)
        if finest.shape != lateral.shape:
            finest = F.interpolate(finest.permute(0, 3, 1, 2), lateral.shape[1:3], mode="bilinear")
            finest = finest.permute(0, 2, 3, 1)
        fused = convolve(lateral.add_(finest), self.layer_1)
        del lateral  # this is the peak of the model's memory
        fused = group_norm(fused, self.layer_1.norm).relu_()
        return Encoded(memory, levels, convolve(fused, self.mask_features).to(memory.dtype))

    def _position_levels(self, levels: Levels) -> Levels:
        """The original reverses its extra levels, but not their position embeddings."""
        count = len(self.names)
        if self.finest_first:
            return levels[:count] + levels[count:][::-1]
        return levels[:-count][::-1] + levels[-count:]

    def _project(self, grids: Mapping[str, Tensor]) -> tuple[Tensor, Levels]:
        main = [self.input_proj[index](grids[name]) for index, name in enumerate(self.names)]
        extra: list[Tensor] = []  # coarsest first in either order, as the weights were trained
        for index in range(len(main), len(self.input_proj)):
            extra.insert(0, self.input_proj[index](extra[0] if extra else grids[self.coarsest]))
        ordered = main + extra if self.finest_first else extra + main
        tokens = torch.cat([grid.flatten(1, 2) for grid in ordered], dim=1)
        return tokens, stack_levels([grid.shape[1:3] for grid in ordered])
