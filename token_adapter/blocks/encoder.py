"""The deformable encoder's layer, over S tokens of C channels from L levels, in any model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.deformable import BoundAttention
from token_adapter.blocks.view import FeedForward
from token_adapter.ops.backend import is_tuned_cpu, note
from token_adapter.ops.canvas import Canvas
from token_adapter.ops.levels import Levels
from token_adapter.ops.linear import activate, in_pieces, linear
from token_adapter.ops.norms import layer_norm
from token_adapter.ops.sizes import length

PIECE_QUERIES = 3072  # fewer spend their time on calls; with more, an MLP needs fresh memory


@dataclass(eq=False)
class PassCache:
    """What the layers of one pass share."""

    canvas: Canvas | None = None  # fresh memory would cost a fault per page
    queries: Any = None  # those that the first layer kept, if the encoder is reduced


class EncoderCall(NamedTuple):
    """The arguments of one call of a layer."""

    tokens: Tensor  # (B, S, C)
    positions: Tensor  # (B, S, C)
    references: Tensor  # relative centres (B, S, 2), or (B, S, L, 2)
    levels: Levels
    cache: PassCache
    padding: Tensor | None = None  # (B, S), true where the values are zero
    owns_tokens: bool = False  # nothing else reads them, so they may be overwritten

    def writable_tokens(self) -> Tensor:
        if self.owns_tokens and not torch.is_grad_enabled():
            return self.tokens.contiguous()
        return self.tokens.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True, kw_only=True)
class EncoderView:
    """Names the parts of a post-norm layer, wherever its library keeps them."""

    attention: Any  # as `BoundAttention` takes it
    norm1: nn.Module
    mlp: FeedForward
    norm2: nn.Module
    dropouts: tuple[float, ...]  # after the attention, the activation and the MLP; 0 in eval mode

    @property
    def dtype(self) -> torch.dtype:
        """The stream's. Every sum is normalised at once, so half precision is enough for it."""
        return self.attention.output_proj.bias.dtype

    def on_all(self, call: EncoderCall) -> Tensor:
        """Update every token."""
        update = partial(self.update, self.bind(call, length(call.tokens.shape[1])))
        tables = call.tokens, call.positions, call.references
        return in_pieces(update, *tables, rows=PIECE_QUERIES, reuse=call.owns_tokens)

    def bind(self, call: EncoderCall, queries: int) -> BoundAttention:
        """Project the values. From then on the tokens may be overwritten."""
        tokens, attention, canvas = call.tokens, self.attention, None
        if is_tuned_cpu(tokens):
            note("deformable attention", "embedding_bag")
            canvas = call.cache.canvas or Canvas(tokens, call.levels, attention.n_heads, self.dtype)
            call.cache.canvas = canvas
        return BoundAttention(attention, tokens, call.levels, queries, call.padding, canvas)

    def update(
        self, attention: BoundAttention, tokens: Tensor, positions: Tensor, references: Tensor
    ) -> Tensor:
        """Run the layer on any of the tokens that `attention` is bound to."""
        attended = self.attend(attention, tokens + positions, references)
        tokens = layer_norm(tokens, self.norm1, attended)
        return layer_norm(tokens, self.norm2, self.feed_forward(tokens))

    def attend(self, attention: BoundAttention, queries: Tensor, references: Tensor) -> Tensor:
        return _dropout(attention(queries, references), self.dropouts[0])

    def feed_forward(self, tokens: Tensor) -> Tensor:
        mlp, (_, hidden_rate, output_rate) = self.mlp, self.dropouts
        if not hidden_rate:
            return _dropout(mlp(tokens), output_rate)
        hidden = F.dropout(activate(linear(tokens, mlp.fc1), mlp.activation), hidden_rate)
        return _dropout(linear(hidden, mlp.fc2), output_rate)


def _dropout(values: Tensor, rate: float) -> Tensor:
    return F.dropout(values, rate) if rate else values
