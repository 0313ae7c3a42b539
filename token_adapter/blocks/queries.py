"""`encoder_r`: two ways for a deformable encoder to do without a share of its finest queries.

The first layer of a pass chooses the queries, and each layer then runs on them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from token_adapter.blocks.deformable import BoundAttention
from token_adapter.blocks.encoder import PIECE_QUERIES, EncoderCall, EncoderView
from token_adapter.ops.backend import is_tuned_cpu, reduction_work, without_autocast
from token_adapter.ops.levels import Levels, finest_level
from token_adapter.ops.linear import linear
from token_adapter.ops.norms import layer_norm
from token_adapter.ops.rows import Members, flat_index, list_members, take_rows
from token_adapter.ops.sizes import length, share_of
from token_adapter.reduction.adaptive import adaptive_leaders
from token_adapter.reduction.focus import ranked, standardise
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.neighbours import normalise
from token_adapter.reduction.shrunk import Selection

GROUPING_RADIUS = 2  # a group samples around its mean position, so it has to stay compact


class MergedQueries:
    """Sampling and the feed-forward run once per group of similar neighbours.

    The values keep their full size, and each token keeps its own residual stream and norms.
    """

    def __init__(self, call: EncoderCall, share: float) -> None:
        with reduction_work():
            self.groups = _group_finest(call.tokens.detach(), call.levels, share)
        self.count = length(self.groups.sizes.shape[1])
        self._means: list[Tensor] = []  # of the positions and the references
        self._pieces: list[list[tuple[Members, Tensor, Tensor]]] = []  # the same, image by image

    def run(self, view: EncoderView, call: EncoderCall, _: int) -> Tensor:
        if is_tuned_cpu(call.tokens):
            return self._run_in_pieces(view, call)
        groups, tokens = self.groups, call.tokens
        if not self._means or torch.is_grad_enabled():  # a checkpoint replays each layer alone
            with reduction_work():
                references = groups.mean(call.references.flatten(2))
                positions = groups.mean(call.positions).to(tokens.dtype)
            self._means = [positions, references.unflatten(2, call.references.shape[2:])]
        means = groups.mean(tokens).to(tokens.dtype)
        updates = _updates(view, view.bind(call, self.count), means, *self._means)
        return _apply_updates(view, tokens, groups.of_token, *updates)

    def _run_in_pieces(self, view: EncoderView, call: EncoderCall) -> Tensor:
        """Take a few groups of one image at a time through the whole layer, in place."""
        if not self._pieces:
            with reduction_work():
                images = zip(self.groups.of_token, call.positions, call.references, strict=True)
                self._pieces = [_pieces_of(*image) for image in images]
        tokens = call.writable_tokens()
        for image, (table, pieces) in enumerate(zip(tokens, self._pieces, strict=True)):
            padding = None if call.padding is None else call.padding[image, None]
            attention = view.bind(call._replace(tokens=table[None], padding=padding), self.count)
            for members, positions, references in pieces:
                updates = _updates(
                    view, attention, members.mean(table)[None], positions, references
                )
                rows = table.index_select(0, members.tokens)[None]
                rows = _apply_updates(view, rows, members.group, *updates)
                table.index_copy_(0, members.tokens, rows[0])
        return tokens


def _group_finest(tokens: Tensor, levels: Levels, share: float) -> Groups:
    """Group the finest level's tokens. Every other token is a group of its own."""
    finest = finest_level(levels)
    size, area = (finest.height, finest.width), finest.height * finest.width
    count = share_of(area, 1 - share)
    with without_autocast(tokens):
        normalised = normalise(finest.grid(tokens).flatten(1, 2))
        leaders = adaptive_leaders(normalised, size, count, GROUPING_RADIUS) + finest.start
    cells = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
    leaders = torch.cat([cells[:, : finest.start], leaders, cells[:, finest.start + area :]], dim=1)
    return Groups.from_leaders(leaders, length(tokens.shape[1]) - area + count)


def _pieces_of(
    of_token: Tensor, positions: Tensor, references: Tensor
) -> list[tuple[Members, Tensor, Tensor]]:
    """Cut one image's groups into runs, with their mean positions and references, (1, m, ...)."""
    table, shape = references.flatten(1).float(), references.shape[1:]
    return [
        (members, members.mean(positions)[None], members.mean(table).view(1, -1, *shape))
        for members in list_members(of_token, PIECE_QUERIES)
    ]


def _updates(
    view: EncoderView,
    attention: BoundAttention,
    means: Tensor,
    positions: Tensor,
    references: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return what attention and the feed-forward add to each group, both (B, M, C)."""
    attended = view.attend(attention, means + positions, references)
    return attended, view.feed_forward(layer_norm(means, view.norm1, attended))


def _apply_updates(
    view: EncoderView, tokens: Tensor, group: Tensor, attended: Tensor, fed: Tensor
) -> Tensor:
    tokens = layer_norm(tokens, view.norm1, take_rows(attended, group))
    return layer_norm(tokens, view.norm2, take_rows(fed, group))


class FocusedQueries:
    """The finest level's least important queries stop. Each layer predicts their change."""

    def __init__(self, call: EncoderCall, share: float, selection: Selection) -> None:
        tokens, finest = call.tokens, finest_level(call.levels)
        total, area = length(tokens.shape[1]), finest.height * finest.width
        count = share_of(area, 1 - share)
        with reduction_work(), without_autocast(tokens):
            order = ranked(standardise(finest.grid(tokens).flatten(1, 2)), selection.scorer)
            stops = torch.zeros_like(tokens[..., 0], dtype=torch.long)
            stops = stops.scatter(1, order[:, count:] + finest.start, 1) * total
            # Back in raster order, neighbouring queries read neighbouring values.
            keys = stops + torch.arange(total, device=tokens.device)
            cells = keys.topk(total, dim=1, largest=False).indices
        self.active, self.stopped = cells.split([total - area + count, area - count], dim=1)
        self.changes = selection.changes

    def run(self, view: EncoderView, call: EncoderCall, layer_index: int) -> Tensor:
        attention = view.bind(call, length(self.active.shape[1]))
        shape = call.tokens.shape
        table = call.writable_tokens().view(-1, shape[2])

        def update(tokens: Tensor, index: Tensor) -> Tensor:
            references = _rows_of(call.references.flatten(2), index)
            references = references.unflatten(2, call.references.shape[2:])
            return view.update(attention, tokens, _rows_of(call.positions, index), references)

        predict = partial(_predicted, self.changes[layer_index])
        for index, function in ((self.active, update), (self.stopped, predict)):
            _update_rows(table, length(shape[0]), length(shape[1]), index, function)
        return table.view(shape)


def _predicted(change: nn.Linear, tokens: Tensor, _: Tensor) -> Tensor:
    return tokens + linear(standardise(tokens), change)


def _rows_of(table: Tensor, index: Tensor) -> Tensor:
    """Like `take_rows`, which would copy the whole of a table that is expanded over the batch."""
    return table.gather(1, index[..., None].expand(-1, -1, table.shape[2]))


def _update_rows(
    table: Tensor, batch: int, total: int, index: Tensor, update: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replace the rows `index` (B, n) of `table` (B S, C) by `update(rows, index)`."""
    for piece in index.split(-(-PIECE_QUERIES // batch), dim=1) if is_tuned_cpu(table) else [index]:
        rows = flat_index(piece, batch, total)
        tokens = table.index_select(0, rows).view(batch, -1, table.shape[1])
        table.index_copy_(0, rows, update(tokens, piece).flatten(0, 1).to(table.dtype))
