"""The deformable encoder, over S tokens of C channels from all levels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.hosts.modules import MergesQueries
from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.ops.levels import Level, Levels
from token_adapter.ops.linear import in_pieces, linear, two_layers
from token_adapter.ops.rows import take_rows
from token_adapter.projects.maskdino.layers import DeformableAttention, sine_embedding
from token_adapter.reduction.adaptive import adaptive_leaders
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.neighbours import normalise

GROUPING_RADIUS = 2  # a group samples around its mean position, so it has to stay compact


class MergedQueries(NamedTuple):
    groups: Groups
    positions: Tensor  # (B, M, C)
    centres: Tensor  # (B, M, 2)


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
        if not (self.training and self.dropout.p):
            return two_layers(tokens, self.linear1, "relu", self.linear2)
        hidden = self.dropout(linear(tokens, self.linear1, "relu"))
        return self.dropout(linear(hidden, self.linear2))

    def forward(self, tokens: Tensor, positions: Tensor, centres: Tensor, levels: Levels) -> Tensor:
        """Update tokens (B, S, C), given their position embeddings and centres (B, S, 2)."""
        attend = self.self_attn.bind(tokens, levels, int(tokens.shape[1]))

        def update(tokens: Tensor, positions: Tensor, centres: Tensor) -> Tensor:
            tokens = self.norm1(tokens + self.dropout(attend(tokens + positions, centres)))
            return self.norm2(tokens + self.feed_forward(tokens))

        return in_pieces(update, tokens, positions, centres, reuse=True)

    def forward_merged(self, tokens: Tensor, queries: MergedQueries, levels: Levels) -> Tensor:
        """Like `forward`, but sampling and the feed-forward run once per group.

        The values keep their full size, and each token keeps its own residual stream and norms.
        """
        groups = queries.groups
        attend = self.self_attn.bind(tokens, levels, int(groups.sizes.shape[1]))

        def updates(means: Tensor, positions: Tensor, centres: Tensor) -> Tensor:
            attended = self.dropout(attend(means + positions, centres))
            return torch.cat([attended, self.feed_forward(self.norm1(means + attended))], dim=2)

        shared = in_pieces(updates, groups.mean(tokens), queries.positions, queries.centres)

        def update(tokens: Tensor, index: Tensor) -> Tensor:
            attended, fed = take_rows(shared, index).chunk(2, dim=2)
            return self.norm2(self.norm1(tokens + attended) + fed)

        return in_pieces(update, tokens, groups.of_token, reuse=True)


class DeformableEncoder(MergesQueries):
    def __init__(
        self, width: int, hidden: int, heads: int, levels: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.level_embed = nn.Parameter(torch.randn(levels, width))
        layers = (EncoderLayer(width, hidden, heads, levels, dropout) for _ in range(depth))
        self.encoder = nn.Module()
        self.encoder.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor, levels: Levels, position_levels: Levels) -> Tensor:
        """Map (B, S, C) to the same shape. Without gradients, `tokens` may be overwritten."""
        embedded = zip(position_levels, self.level_embed, strict=True)
        positions = torch.cat([_positions(*pair) for pair in embedded]).expand_as(tokens)
        centres = torch.cat([level.centres(tokens.device) for level in levels])
        centres = centres.expand(tokens.shape[0], -1, -1)
        layers: Any = self.encoder.layers
        if not self.merged_share:
            for layer in layers:
                tokens = layer(tokens, positions, centres, levels)
            return tokens
        with reduction_work():
            groups = _group_finest(tokens.detach(), levels, self.merged_share)
            queries = MergedQueries(groups, groups.mean(positions), groups.mean(centres))
        for layer in layers:
            tokens = layer.forward_merged(tokens, queries, levels)
        return tokens


def _group_finest(tokens: Tensor, levels: Levels, merged_share: float) -> Groups:
    """Group the finest level's tokens. Every other token is a group of its own."""
    finest = max(levels, key=lambda level: level.height * level.width)
    size, area = (finest.height, finest.width), finest.height * finest.width
    count = max(1, round(area * (1 - merged_share)))
    with without_autocast(tokens):
        normalised = normalise(finest.grid(tokens).flatten(1, 2))
        leaders = adaptive_leaders(normalised, size, count, GROUPING_RADIUS) + finest.start
    own = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
    leaders = torch.cat([own[:, : finest.start], leaders, own[:, finest.start + area :]], dim=1)
    return Groups.from_leaders(leaders, int(tokens.shape[1]) - area + count)


def _positions(level: Level, embedding: Tensor) -> Tensor:
    """Return the sine embedding of each token plus the level's `embedding` (C,), (h * w, C)."""
    rows, columns = (
        sine_embedding(torch.arange(1, size + 1, device=half.device) / (size + 1e-6), len(half))
        + half
        for size, half in zip((level.height, level.width), embedding.chunk(2), strict=True)
    )
    return torch.cat(torch.broadcast_tensors(rows[:, None], columns), dim=2).flatten(0, 1)
