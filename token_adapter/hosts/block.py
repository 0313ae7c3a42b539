"""What Swin and ViT blocks have in common: everything but the attention itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.activations import Activation
from token_adapter.ops.linear import Dense, Joined, Layer, linear, two_layers
from token_adapter.ops.norms import layer_norm


@dataclass(eq=False)
class FeedForward:
    """Two linear layers around an activation, by default the exact GELU."""

    fc1: nn.Linear | Dense
    fc2: nn.Linear | Dense
    activation: Activation = "gelu"

    def __call__(self, tokens: Tensor) -> Tensor:
        return two_layers(tokens, self.fc1, self.activation, self.fc2)


@dataclass(frozen=True, kw_only=True)
class BlockView:
    """Names the parts of a pre-norm block, wherever its library keeps them."""

    norm1: Callable[[Tensor], Tensor]
    qkv: Layer
    projection: nn.Linear | Dense
    norm2: Callable[[Tensor], Tensor]
    mlp: Callable[[Tensor], Tensor]
    scale: float | None = None  # of the attention logits
    layer_scales: tuple[Tensor, Tensor] | None = None
    drop_path: float = 0.0  # 0 outside training

    def before_attention(self, tokens: Tensor) -> Tensor:
        """Map (B, N, C) to q, k and v, (B, N, 3 C)."""
        return linear(layer_norm(tokens, self.norm1, read_as=_precision(self.qkv)), self.qkv)

    def after_attention(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = self._add(tokens, linear(attended, self.projection), 0)
        read_as = _precision(self.mlp.fc1) if isinstance(self.mlp, FeedForward) else None
        return self._add(tokens, self.mlp(layer_norm(tokens, self.norm2, read_as=read_as)), 1)

    def _add(self, tokens: Tensor, update: Tensor, branch: int) -> Tensor:
        if self.layer_scales is not None:
            update = update * self.layer_scales[branch]
        if self.drop_path:
            update = update * F.dropout(update.new_ones(len(update), 1, 1), self.drop_path)
        return tokens + update


def _precision(layer: Layer) -> torch.dtype:
    return (layer.parts[0] if isinstance(layer, Joined) else layer).weight.dtype
