"""Query selection and the transformer decoder, for Q queries of C channels and K classes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.modules import StopsEarly
from token_adapter.errors import InputError
from token_adapter.ops.backend import large_shape_cache, without_autocast
from token_adapter.ops.levels import Levels
from token_adapter.ops.linear import Dense, Layer, in_pieces, linear
from token_adapter.ops.norms import layer_norm
from token_adapter.ops.sizes import at_most, length
from token_adapter.projects.maskdino.boxes import enclose, inverse_sigmoid
from token_adapter.projects.maskdino.layers import DeformableAttention, Mlp, sine_embedding
from token_adapter.projects.maskdino.pixel_decoder import Encoded

HEADS = 8  # the official NHEADS reaches only the encoder
BOX_STYLES = ("no", "bitmask", "mask2box")
NOT_THE_ORIGINALS_HEAD = (
    "sem_seg_head takes features alone, and returns mask embeddings, not the original's dict: "
    "model.network()(images) maps normalised images to pred_logits, pred_boxes and pred_masks"
)


class Prediction(NamedTuple):
    logits: Tensor  # (B, Q, K)
    boxes: Tensor  # (B, Q, 4), relative to the padded image
    mask_embeddings: Tensor  # (B, Q, M); mask logits are their products with the mask features

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            raise InputError(NOT_THE_ORIGINALS_HEAD)
        return tuple.__getitem__(self, index)


class Proposals(NamedTuple):
    """The encoder tokens with the best class scores."""

    tokens: Tensor  # (B, Q): indices into the memory, best first
    content: Tensor  # (B, Q, C)
    anchors: Tensor  # (B, Q, 4) logits


class DecoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, levels: int, dropout: float) -> None:
        super().__init__()
        self.cross_attn = DeformableAttention(width, HEADS, levels)
        self.norm1 = nn.LayerNorm(width)
        self.self_attn = nn.MultiheadAttention(width, HEADS, dropout=dropout)
        self.norm2 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, hidden)
        self.linear2 = nn.Linear(hidden, width)
        self.norm3 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        for layer in (self.linear1, self.linear2, self.self_attn.out_proj):
            nn.init.xavier_uniform_(layer.weight)

    def forward(
        self, x: Tensor, position: Tensor, boxes: Tensor, encoded: Encoded, visible: Tensor | None
    ) -> Tensor:
        x = layer_norm(x, self.norm2, self.dropout(self._attend_to_queries(x, position, visible)))
        # The decoder's weights expect the levels in the reverse of the encoder's order.
        attend = self.cross_attn.bind(encoded.memory, encoded.levels[::-1], length(x.shape[1]))
        x = layer_norm(x, self.norm1, self.dropout(attend(x + position, boxes)))
        hidden = self.dropout(linear(x, self.linear1, "relu"))
        return layer_norm(x, self.norm3, self.dropout(linear(hidden, self.linear2)))

    def _attend_to_queries(self, x: Tensor, position: Tensor, visible: Tensor | None) -> Tensor:
        weights = self.self_attn.in_proj_weight.chunk(3), self.self_attn.in_proj_bias.chunk(3)
        positioned = x + position
        q, k, v = (
            linear(source, Dense(weight, bias)).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for source, weight, bias in zip((positioned, positioned, x), *weights, strict=True)
        )
        dropout = self.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, visible, dropout)
        return linear(attended.transpose(1, 2).flatten(2), self.self_attn.out_proj)


class _Stack(nn.Module):
    """Holds the layers under their official names."""

    def __init__(self, layers: list[DecoderLayer], norm: nn.LayerNorm, box_head: Mlp) -> None:
        super().__init__()
        width = norm.normalized_shape[0]
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.ref_point_head = Mlp([2 * width, width, width])
        for weight in self.ref_point_head.parameters():
            if weight.dim() == 2:
                nn.init.xavier_uniform_(weight)
        self.bbox_embed = nn.ModuleList([box_head] * len(layers))


class Decoder(StopsEarly):
    def __init__(
        self,
        classes: int = 80,
        *,
        queries: int = 300,
        levels: int = 5,
        width: int = 256,
        hidden: int = 2048,
        depth: int = 9,
        mask_width: int = 256,
        two_stage: bool = True,
        learn_content: bool = False,
        box_style: str = "bitmask",
        no_object_class: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.queries, self.two_stage, self.box_style = queries, two_stage, box_style
        self.depth = depth
        self.query_feat = nn.Embedding(queries, width) if learn_content or not two_stage else None
        if two_stage:
            self.enc_output = nn.Linear(width, width)
            self.enc_output_norm = nn.LayerNorm(width)
        else:
            self.query_embed = nn.Embedding(queries, 4)
        self.class_embed = nn.Linear(width, classes + no_object_class)
        nn.init.constant_(self.class_embed.bias, -4.6)  # 1%, so that focal loss starts calmly
        self.label_enc = nn.Embedding(classes, width)
        self.mask_embed = Mlp([width, width, width, mask_width])
        self.decoder_norm = nn.LayerNorm(width)
        box_head = Mlp([width, width, width, 4])
        for parameter in box_head.layers[-1].parameters():
            nn.init.zeros_(parameter)
        layers = [DecoderLayer(width, hidden, levels, dropout) for _ in range(depth)]
        self.decoder = _Stack(layers, self.decoder_norm, box_head)
        # Official checkpoints store the one box head under all of these names.
        self._bbox_embed, self.bbox_embed = box_head, self.decoder.bbox_embed

    def forward(self, encoded: Encoded) -> Prediction:
        content, boxes = self.first_queries(encoded, self.propose(encoded))
        *_, (content, boxes) = islice(self.refine(content, boxes, encoded), self.last_layer or None)
        return self.predict(content, boxes)

    def value_projections(self) -> list[nn.Module]:
        """Return the layers that read every token of the memory."""
        return [part.value_proj for part in self.modules() if isinstance(part, DeformableAttention)]

    def propose(self, encoded: Encoded) -> Proposals | None:
        if not self.two_stage:
            return None
        memory = encoded.memory
        anchors, usable = _anchors(encoded.levels, memory.device)

        def tokens_at(index: Tensor) -> Tensor:
            chosen = memory.gather(1, index[..., None].expand(-1, -1, memory.shape[2]))
            return chosen.float() * usable[index]

        if memory.dtype == torch.float32:
            with _untracked():
                scores = in_pieces(lambda x, kept: self._score(x * kept), memory, usable[None])
            index = _best(scores, self.queries).indices
            return Proposals(index, self._embed(tokens_at(index)), anchors[index])
        # Half precision makes ties, so twice as many are ranked again in float32.
        border_score = self._score(memory.new_zeros(1, 1, memory.shape[2], dtype=torch.float32))
        scores = self._score(memory).where(usable[:, 0], border_score)
        rough_scores, shortlist = _best(scores, 2 * self.queries)
        index = shortlist.gather(1, _best(self._score(tokens_at(shortlist)), self.queries).indices)
        overflow = 0 * rough_scores[:, :1, None]  # a NaN ranks first, and must reach the outputs
        return Proposals(index, self._embed(tokens_at(index)) + overflow, anchors[index])

    def _embed(self, tokens: Tensor) -> Tensor:
        """Map the memory's tokens (B, N, C) to proposals' content, in the tokens' precision."""
        projected = linear(tokens, _cast(self.enc_output, tokens.dtype))
        return layer_norm(projected, self.enc_output_norm)

    def _score(self, tokens: Tensor) -> Tensor:
        return linear(self._embed(tokens), _cast(self.class_embed, tokens.dtype)).amax(dim=2)

    def proposal_boxes(self, proposals: Proposals) -> Tensor:
        return (self._bbox_embed(proposals.content) + proposals.anchors).sigmoid()

    def first_queries(self, encoded: Encoded, proposals: Proposals | None) -> tuple[Tensor, Tensor]:
        """Return the content (B, Q, C) and the boxes (B, Q, 4) that enter the first layer."""
        batch = encoded.memory.shape[0]
        if proposals is None:
            boxes = self.query_embed.weight.sigmoid().expand(batch, -1, -1)
        else:
            with _untracked():
                boxes = self._first_boxes(proposals, encoded.mask_features)
        if self.query_feat is not None:
            return self.query_feat.weight[: boxes.shape[1]].expand(batch, -1, -1), boxes
        assert proposals is not None
        return proposals.content.detach(), boxes

    def _first_boxes(self, proposals: Proposals, mask_features: Tensor) -> Tensor:
        if self.box_style == "no":
            return self.proposal_boxes(proposals)
        embeddings = self.mask_embed(self.decoder_norm(proposals.content))
        pairs = zip(
            mask_features.unbind(), embeddings.to(mask_features.dtype).unbind(), strict=True
        )
        boxes = [
            enclose(linear(pixels, Dense(rows))[None], self.box_style) for pixels, rows in pairs
        ]
        return inverse_sigmoid(torch.cat(boxes)).sigmoid()

    def refine(
        self, content: Tensor, boxes: Tensor, encoded: Encoded, visible: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's output and the boxes that it started from.

        `visible` (Q, Q) says which queries each query may attend to.
        """
        anchor = boxes
        for index, layer in enumerate(self.decoder.layers):
            if index:
                boxes = (self._bbox_embed(content) + inverse_sigmoid(anchor)).sigmoid()
                anchor = boxes.detach()
            x, y, width, height = sine_embedding(anchor, int(content.shape[2]) // 2).unbind(dim=2)
            position = self.decoder.ref_point_head(torch.cat([y, x, width, height], dim=2))
            with without_autocast(content):  # as in the original
                content = layer(content.float(), position.float(), anchor.float(), encoded, visible)
            yield content, boxes

    def predict(self, content: Tensor, boxes: Tensor) -> Prediction:
        """Read one layer's output. As in the original, classes and masks are normalised twice."""
        content = self.decoder_norm(content)
        return self.describe(
            content, (self._bbox_embed(content) + inverse_sigmoid(boxes)).sigmoid()
        )

    def describe(self, content: Tensor, boxes: Tensor) -> Prediction:
        """Add classes and masks to queries whose boxes are final."""
        content = self.decoder_norm(content)
        return Prediction(linear(content, self.class_embed), boxes, self.mask_embed(content))


def _best(scores: Tensor, count: int) -> Any:
    return scores.topk(at_most(length(scores.shape[1]), count), dim=1)


def _cast(layer: nn.Linear, dtype: torch.dtype) -> Layer:
    """Return the float32 `layer` for one product in `dtype`."""
    if dtype == torch.float32:
        return layer
    return Dense(layer.weight.to(dtype), layer.bias.to(dtype))


@contextmanager
def _untracked() -> Iterator[None]:
    """Run without gradients. Autocast would keep weights cast here, and train through them."""
    if not torch.is_grad_enabled():
        yield
        return
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


@large_shape_cache
def _anchors(levels: Levels, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each token's anchor logits (S, 4), and whether it is clear of the border (S, 1)."""
    boxes = torch.cat(
        [
            F.pad(level.centres(device), (0, 2), value=0.05 * 2 ** (len(levels) - 1 - index))
            for index, level in enumerate(levels)
        ]
    )
    usable = ((boxes > 0.01) & (boxes < 0.99)).all(dim=1, keepdim=True)
    return torch.where(usable, (boxes / (1 - boxes)).log(), torch.inf), usable
