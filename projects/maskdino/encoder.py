"""The deformable encoder, over S tokens of C channels from all levels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.blocks.modules import MergesQueries
from token_adapter.ops.backend import is_tuned_cpu, note, reduction_work, without_autocast
from token_adapter.ops.canvas import Canvas
from token_adapter.ops.levels import Level, Levels
from token_adapter.ops.linear import in_pieces, linear, two_layers
from token_adapter.ops.norms import layer_norm
from token_adapter.ops.rows import Members, flat_index, list_members, take_rows
from token_adapter.ops.sizes import length, share_of
from token_adapter.projects.maskdino.layers import (
    BoundAttention,
    DeformableAttention,
    sine_embedding,
)
from token_adapter.reduction.adaptive import adaptive_leaders
from token_adapter.reduction.focus import ranked, standardise
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.neighbours import normalise
from token_adapter.reduction.shrunk import Selection

GROUPING_RADIUS = 2  # a group samples around its mean position, so it has to stay compact
PIECE_QUERIES = 1024  # each needs 20 kB on its way through a layer
_update = partial(in_pieces, rows=PIECE_QUERIES, reuse=True)


class MergedQueries(NamedTuple):
    groups: Groups
    positions: Tensor  # (B, M, C)
    centres: Tensor  # (B, M, 2)


class _MergedPiece(NamedTuple):
    """Some of one image's m groups."""

    members: Members
    positions: Tensor  # (1, m, C)
    centres: Tensor  # (1, m, 2)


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

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        centres: Tensor,
        levels: Levels,
        canvas: Canvas | None = None,
    ) -> Tensor:
        """Update tokens (B, S, C), given their position embeddings and centres (B, S, 2)."""
        attend = self.self_attn.bind(tokens, levels, length(tokens.shape[1]), canvas)
        return _update(partial(self.update, attend), tokens, positions, centres)

    def update(
        self, attend: BoundAttention, tokens: Tensor, positions: Tensor, centres: Tensor
    ) -> Tensor:
        """Run the layer on any of the tokens that `attend` is bound to."""
        tokens = layer_norm(tokens, self.norm1, self.dropout(attend(tokens + positions, centres)))
        return layer_norm(tokens, self.norm2, self.feed_forward(tokens))

    def update_merged(self, attend: BoundAttention, table: Tensor, piece: _MergedPiece) -> None:
        """Do what `forward_merged` does for a few groups, in place in one image's table (S, C)."""
        members = piece.members
        means = members.mean(table)[None]
        attended = self.dropout(attend(means + piece.positions, piece.centres)).float()
        fed = self.feed_forward(self.norm1(means.add_(attended)))
        own = table.index_select(0, members.tokens).add_(attended[0].index_select(0, members.group))
        own = self.norm1(own).add_(fed[0].index_select(0, members.group))
        table.index_copy_(0, members.tokens, self.norm2(own))

    def forward_merged(self, tokens: Tensor, queries: MergedQueries, levels: Levels) -> Tensor:
        """Like `forward`, but sampling and the feed-forward run once per group.

        The values keep their full size, and each token keeps its own residual stream and norms.
        """
        groups = queries.groups
        attend = self.self_attn.bind(tokens, levels, length(groups.sizes.shape[1]))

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
        positions = _positions(position_levels, self.level_embed).expand_as(tokens)
        centres = torch.cat([level.centres(tokens.device) for level in levels])
        centres = centres.expand(tokens.shape[0], -1, -1)
        layers: Any = self.encoder.layers
        if not self.merged_share:
            canvas = self._shared_canvas(tokens, levels)
            for layer in layers:
                tokens = layer(tokens, positions, centres, levels, canvas)
            return tokens
        if self.fitted is not None and layers:
            return self._focused(tokens, positions, centres, levels, self.fitted(self.stack())[0])
        canvas = self._shared_canvas(tokens[:1], levels)
        if canvas is not None:
            for image in tokens.split(1):
                self._merged_in_place(image, positions[:1], centres[:1], canvas)
            return tokens
        with reduction_work():
            groups = _group_finest(tokens.detach(), levels, self.merged_share)
            queries = MergedQueries(groups, groups.mean(positions), groups.mean(centres))
        for layer in layers:
            tokens = layer.forward_merged(tokens, queries, levels)
        return tokens

    def stack(self) -> list[nn.Module]:
        layers: Any = self.encoder.layers
        return list(layers)

    def finest(self, tokens: Tensor, arguments: Sequence[Any]) -> Tensor:
        return _finest(arguments[3]).grid(tokens)

    def _focused(
        self, tokens: Tensor, positions: Tensor, centres: Tensor, levels: Levels, maps: Selection
    ) -> Tensor:
        """Stop the finest level's least important queries. Each layer predicts their change."""
        finest, (batch, total, width) = _finest(levels), map(length, tokens.shape)
        area = finest.height * finest.width
        count = share_of(area, 1 - self.merged_share)
        with reduction_work(), without_autocast(tokens):
            order = ranked(standardise(finest.grid(tokens).flatten(1, 2)), maps.scorer)
            stops = torch.zeros_like(tokens[..., 0], dtype=torch.long)
            stops = stops.scatter(1, order[:, count:] + finest.start, 1) * total
            # Back in raster order, neighbouring queries read neighbouring values.
            keys = stops + torch.arange(total, device=tokens.device)
            cells = keys.topk(total, dim=1, largest=False).indices
            going, stopped = cells.split([total - area + count, area - count], dim=1)
            own, positions, centres = (take_rows(t, going) for t in (tokens, positions, centres))
            rest = take_rows(tokens, stopped)
        canvas, layers = self._shared_canvas(tokens, levels), self.stack()
        table = tokens.reshape(-1, width)
        for layer, change in zip(layers, maps.changes, strict=True):
            assert isinstance(layer, EncoderLayer)
            attend = layer.self_attn.bind(
                table.view(tokens.shape), levels, length(own.shape[1]), canvas
            )
            own = _update(partial(layer.update, attend), own, positions, centres)
            rest = in_pieces(partial(_predicted, change), rest, reuse=True)
            table = table.clone() if torch.is_grad_enabled() else table
            for index, rows in ((going, own), (stopped, rest)):
                table.index_copy_(0, flat_index(index, batch, total), rows.flatten(0, 1).to(table))
        return table.view(tokens.shape)

    def _shared_canvas(self, tokens: Tensor, levels: Levels) -> Canvas | None:
        """Return one canvas for all layers' values, where the CPU's tuned path runs."""
        layers: Any = self.encoder.layers
        if not (is_tuned_cpu(tokens) and layers):
            return None
        note("deformable attention", "embedding_bag")
        attention = layers[0].self_attn
        return Canvas(tokens, attention.value_proj, levels, attention.heads, blank=True)

    def _merged_in_place(
        self, tokens: Tensor, positions: Tensor, centres: Tensor, canvas: Canvas
    ) -> None:
        """Update one image's tokens (1, S, C), each piece going through a whole layer at once."""
        levels, finest, pieces = canvas.levels, _finest(canvas.levels), []
        start, end = finest.start, finest.start + finest.height * finest.width
        with reduction_work():
            groups = _group_finest(tokens, levels, self.merged_share)
            for run in list_members(groups.of_token[0, start:end] - start, PIECE_QUERIES):
                members = run._replace(tokens=run.tokens + start)
                means = (members.mean(table[0])[None] for table in (positions, centres))
                pieces.append(_MergedPiece(members, *means))
        others = [rows for rows in (slice(start), slice(end, None)) if tokens[:, rows].numel()]
        layers: Any = self.encoder.layers
        for layer in layers:
            attend = layer.self_attn.bind(tokens, levels, length(groups.sizes.shape[1]), canvas)
            for piece in pieces:
                layer.update_merged(attend, tokens[0], piece)
            for rows in others:
                tables = tokens[:, rows], positions[:, rows], centres[:, rows]
                tokens[:, rows] = _update(partial(layer.update, attend), *tables)


def _predicted(change: nn.Linear, tokens: Tensor) -> Tensor:
    return tokens + linear(standardise(tokens), change)


def _finest(levels: Levels) -> Level:
    areas = [level.height * level.width for level in levels]
    return levels[areas.index(max(areas))]


def _group_finest(tokens: Tensor, levels: Levels, merged_share: float) -> Groups:
    """Group the finest level's tokens. Every other token is a group of its own."""
    finest = _finest(levels)
    size, area = (finest.height, finest.width), finest.height * finest.width
    count = share_of(area, 1 - merged_share)
    with without_autocast(tokens):
        normalised = normalise(finest.grid(tokens).flatten(1, 2))
        leaders = adaptive_leaders(normalised, size, count, GROUPING_RADIUS) + finest.start
    own = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
    leaders = torch.cat([own[:, : finest.start], leaders, own[:, finest.start + area :]], dim=1)
    return Groups.from_leaders(leaders, length(tokens.shape[1]) - area + count)


def _positions(levels: Levels, embeddings: Tensor) -> Tensor:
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
    return torch.cat(lines).index_select(0, index).view(-1, embeddings.shape[1])
