"""The deformable encoder, over S tokens of C channels from all levels."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from token_adapter.ops.deformable import Level, Levels
from token_adapter.ops.linear import in_pieces, linear
from token_adapter.projects.maskdino.layers import DeformableAttention, sine_embedding


class EncoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, levels: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = DeformableAttention(width, heads, levels)
        self.norm1 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, hidden)
        self.linear2 = nn.Linear(hidden, width)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        nn.init.xavier_uniform_(self.linear1.weight)
        nn.init.xavier_uniform_(self.linear2.weight)

    def feed_forward(self, tokens: Tensor) -> Tensor:
        hidden = self.dropout(linear(tokens, self.linear1, "relu"))
        return self.dropout(linear(hidden, self.linear2))

    def forward(self, tokens: Tensor, positions: Tensor, centres: Tensor, levels: Levels) -> Tensor:
        """Update tokens (B, S, C), given their position embeddings and centres (B, S, 2)."""
        attend = self.self_attn.bind(tokens, levels, int(tokens.shape[1]))

        def update(tokens: Tensor, positions: Tensor, centres: Tensor) -> Tensor:
            tokens = self.norm1(tokens + self.dropout(attend(tokens + positions, centres)))
            return self.norm2(tokens + self.feed_forward(tokens))

        return in_pieces(update, tokens, positions, centres, reuse=True)


class DeformableEncoder(nn.Module):
    def __init__(
        self, width: int, hidden: int, heads: int, levels: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.level_embed = nn.Parameter(torch.randn(levels, width))
        layers = (EncoderLayer(width, hidden, heads, levels, dropout) for _ in range(depth))
        self.encoder = nn.Module()
        self.encoder.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor, levels: Levels) -> Tensor:
        """Map (B, S, C) to the same shape. Without gradients, `tokens` may be overwritten."""
        embedded = zip(levels, self.level_embed, strict=True)
        positions = torch.cat([_positions(*pair) for pair in embedded]).expand_as(tokens)
        centres = torch.cat([cell_centres(level, tokens.device) for level in levels])
        centres = centres.expand(tokens.shape[0], -1, -1)
        for layer in self.encoder.get_submodule("layers").children():
            tokens = layer(tokens, positions, centres, levels)
        return tokens


def cell_centres(level: Level, device: torch.device) -> Tensor:
    """Return the relative x and y of each token, (h * w, 2)."""
    x = (torch.arange(level.width, device=device) + 0.5) / level.width
    y = (torch.arange(level.height, device=device) + 0.5) / level.height
    return torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2).flatten(0, 1)


def _positions(level: Level, embedding: Tensor) -> Tensor:
    """Return the sine embedding of each token plus the level's `embedding` (C,), (h * w, C)."""
    rows, columns = (
        sine_embedding(torch.arange(1, size + 1, device=half.device) / (size + 1e-6), len(half))
        + half
        for size, half in zip((level.height, level.width), embedding.chunk(2), strict=True)
    )
    return torch.cat(torch.broadcast_tensors(rows[:, None], columns), dim=2).flatten(0, 1)
