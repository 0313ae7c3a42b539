"""The deformable encoder's weights, under the official names. `blocks/encoder.py` runs them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.blocks.encoder import EncoderCall, EncoderView, PassCache
from token_adapter.blocks.view import FeedForward
from token_adapter.ops.backend import is_tuned_cpu
from token_adapter.ops.levels import Levels
from token_adapter.projects.maskdino.layers import DeformableAttention, sine_embedding


class EncoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, levels: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = DeformableAttention(width, heads, levels)
        self.norm1 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, hidden)
        self.linear2 = nn.Linear(hidden, width)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = dropout
        nn.init.xavier_uniform_(self.linear1.weight)
        nn.init.xavier_uniform_(self.linear2.weight)

    def view(self) -> EncoderView:
        dropout = self.dropout if self.training else 0.0
        return EncoderView(
            attention=self.self_attn,
            norm1=self.norm1,
            mlp=FeedForward(self.linear1, self.linear2, "relu"),
            norm2=self.norm2,
            dropouts=(dropout, dropout, dropout),
        )

    def forward(
        self, tokens: Tensor, positions: Tensor, centres: Tensor, levels: Levels, cache: PassCache
    ) -> Tensor:
        """Update tokens (B, S, C), given their position embeddings and centres (B, S, 2)."""
        call = EncoderCall(tokens, positions, centres, levels, cache, owns_tokens=True)
        return self.view().on_all(call)


class DeformableEncoder(nn.Module):
    def __init__(
        self, width: int, hidden: int, heads: int, levels: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.level_embed = nn.Parameter(torch.randn(levels, width))
        layers = (EncoderLayer(width, hidden, heads, levels, dropout) for _ in range(depth))
        self.encoder: Any = nn.Module()
        self.encoder.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor, levels: Levels, position_levels: Levels) -> Tensor:
        """Map (B, S, C) to the same shape. Without gradients, `tokens` may be overwritten."""
        layers, cache = self.encoder.layers, PassCache()
        tokens = tokens.to(layers[0].view().dtype) if layers else tokens
        positions = _positions(position_levels, self.level_embed, tokens.dtype).expand_as(tokens)
        centres = torch.cat([level.centres(tokens.device) for level in levels])
        centres = centres.expand(tokens.shape[0], -1, -1)
        for layer in layers:
            tokens = layer(tokens, positions, centres, levels, cache)
        return tokens.float() if is_tuned_cpu(tokens) else tokens  # a CPU samples in float32


def _positions(levels: Levels, embeddings: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the sine embedding of each token plus its level's row of `embeddings`, (S, C)."""
    lines, pairs, start = [], [], 0
    for level, embedding in zip(levels, embeddings, strict=True):
        numbers = []
        for size, half in zip((level.height, level.width), embedding.chunk(2), strict=True):
            steps = torch.arange(size, device=half.device)
            lines.append(sine_embedding((steps + 1) / (size + 1e-6), len(half)) + half)
            numbers.append(steps + start)
            start = start + size
        pairs.append(torch.stack(torch.broadcast_tensors(numbers[0][:, None], numbers[1]), dim=2))
    # One half of the channels depends on the row alone, and the other on the column.
    index = torch.cat([pair.flatten() for pair in pairs])
    return torch.cat(lines).to(dtype).index_select(0, index).view(-1, embeddings.shape[1])
