"""The parts of transformers' OWL-ViT, as functions of tensors, with the text embedded once.

Shapes: N patches in a grid of h x w, C channels, K classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.d2.checkpoint.hub import load_pretrained, load_tokenizer, tune_linear_layers
from token_adapter.errors import InputError


class Tower(nn.Module):
    """The vision tower, for any size in whole patches."""

    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.vision, self.patch = vision, vision.config.patch_size

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised (B, 3, H, W) to the class token and the patches, (B, 1 + N, C)."""
        vision = self.vision
        tokens = vision.pre_layernorm(vision.embeddings(images, interpolate_pos_encoding=True))
        return vision.post_layernorm(vision.encoder(inputs_embeds=tokens).last_hidden_state)

    def grid_size(self, images: Tensor) -> tuple[int, int]:
        return int(images.shape[2]) // self.patch, int(images.shape[3]) // self.patch


class Head(nn.Module):
    queries: Tensor  # (K, D)

    def __init__(self, owl: Any, queries: Tensor) -> None:
        super().__init__()
        self.norm, self.classes, self.boxes = owl.layer_norm, owl.class_head, owl.box_head
        self.register_buffer("queries", queries, persistent=False)
        tune_linear_layers(self)

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return logits (B, N, K), and boxes (B, N, 4) as shares: centre, width and height."""
        patches = self.norm(tokens[:, 1:] * tokens[:, :1])
        logits = self.classes(patches, self.queries[None], None)[0]
        return logits, (self.boxes(patches) + _box_bias(*size, tokens.device)).sigmoid()


class Network(nn.Module):
    def __init__(self, backbone: Tower, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        logits, boxes = self.head(self.backbone(images), self.backbone.grid_size(images))
        return {"pred_logits": logits, "pred_boxes": boxes}


def load_network(source: str, prompts: Sequence[str], key: str = "MODEL.WEIGHTS") -> Network:
    """The text tower is used here, and then dropped."""
    owl = load_pretrained("OwlViTForObjectDetection", source, key)
    tokenizer, longest = load_tokenizer(source, key), owl.config.text_config.max_position_embeddings
    text = tokenizer(list(prompts), padding=True, return_tensors="pt", verbose=False)
    lengths = text.attention_mask.sum(dim=1).tolist()
    if long := [
        repr(text_prompt)
        for text_prompt, count in zip(prompts, lengths, strict=True)
        if count > longest
    ]:
        raise InputError(
            f"OWL-ViT reads at most {longest} tokens, and these are longer: {', '.join(long)}. "
            "Shorten MODEL.OWL.PROMPT, whose least is '{}', or the names: a dataset's as in "
            "DATASETS.CLASS_MAP '{long name: short name}'"
        )
    with torch.no_grad():
        queries = owl.owlvit.get_text_features(text.input_ids, text.attention_mask).pooler_output
    queries = queries / queries.norm(dim=1, keepdim=True)
    return Network(Tower(owl.owlvit.vision_model), Head(owl, queries)).eval()


def _box_bias(height: int, width: int, device: torch.device) -> Tensor:
    """Return the logits (N, 4) of each patch's own box, from which its prediction starts."""
    y, x = (torch.arange(1, side + 1, device=device) / side for side in (height, width))
    shares = torch.stack(torch.broadcast_tensors(x, y[:, None], x[0], y[0]), dim=2).flatten(0, 1)
    return (shares + 1e-4).log() - (1e-4 - shares).log1p()
