"""Keeping the tokens that `focus` stopped from becoming OWL-ViT's detections.

Its head reads a box from every token. A predicted token lacks what would have told it from its
neighbours, so in a crowd dozens of them score too high at once. They therefore leave the tower as
copies of their mean, and the head passes over copies. That needs no state between the two.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.mlp import is_class

_HEADS = "OwlViTClassPredictionHead", "Owlv2ClassPredictionHead"
NO_OBJECT = -30.0  # a logit
COMPARED_CHANNELS = 16


def class_heads(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if is_class(part, "transformers", *_HEADS)]


def blank(tokens: Tensor, stopped: Tensor) -> Tensor:
    """Replace those of the last N of `tokens` (B, P + N, C) that were `stopped` (B, N)."""
    marks = F.pad(stopped.to(tokens.dtype), (int(tokens.shape[1] - stopped.shape[1]), 0))[:, None]
    mean = marks / marks.sum(dim=2, keepdim=True).clamp(min=1) @ tokens
    return torch.where(marks.transpose(1, 2) > 0, mean, tokens)


def score_without_copies(
    head: nn.Module, image_embeds: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    logits, embeddings = type(head).forward(head, image_embeds, *args, **kwargs)
    channels = image_embeds[..., :COMPARED_CHANNELS]
    copies = (channels[:, :, None] == channels[:, None]).all(dim=3).sum(dim=2, keepdim=True)
    return logits.masked_fill(copies > 1, NO_OBJECT), embeddings
