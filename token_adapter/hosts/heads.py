"""Exact, faster forms of what surrounds the encoder in transformers' deformable models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.hooks import has_hooks, honour_hooks
from token_adapter.blocks.mlp import is_class
from token_adapter.hosts.host import (
    are_attentions_wanted,
    attentions_wanted,
    named_arguments,
    plain_linear,
    require,
)
from token_adapter.hosts.unused_parts import unused_parts

FUSIONS = "GroundingDinoBiMultiHeadAttention", "MMGroundingDinoBiMultiHeadAttention"
PIXEL_DECODERS = "Mask2FormerPixelDecoder", "OneFormerPixelDecoder"
MASK_DECODER_LAYERS = (
    "Mask2FormerMaskedAttentionDecoderLayer",
    "OneFormerTransformerDecoderCrossAttentionLayer",
    "OneFormerTransformerDecoderQueryTransformerDecoderLayer",
)
# These take `output_attentions`, and do not pass it on to the parts that we replace.
ATTENTION_COLLECTORS = (
    "GroundingDinoEncoder",
    "MMGroundingDinoEncoder",
    "Mask2FormerMaskedAttentionDecoderLayer",
    "OneFormerTransformerDecoderLayer",
)
LOWEST_FUSION_LOGIT = -50000  # below the highest, as the library clamps them


def faster_forms(model: Any) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Yield modules, each with a function of it and its arguments that gives its output."""
    for module in model.modules():
        if is_class(module, "transformers", *ATTENTION_COLLECTORS):
            yield module, announce_attentions
        if is_class(module, "transformers", *FUSIONS):
            yield module, fuse_image_and_text
        if is_class(module, "transformers", *MASK_DECODER_LAYERS):
            yield from ((attention, attend_to_pixels) for attention in _attentions(module))
        if is_class(module, "transformers", "Mask2FormerMaskedAttentionDecoder"):
            is_usual = is_class(module.mask_predictor, "transformers", "Mask2FormerMaskPredictor")
            if is_usual and all(map(_takes_shared_masks, module.layers)):
                yield module.mask_predictor, predict_masks
        if is_class(module, "transformers", *PIXEL_DECODERS):
            laterals = (part for name, part in module.named_children() if "adapter_" in name)
            yield from ((lateral, convolve_channels_last) for lateral in laterals)


def _attentions(layer: nn.Module) -> list[nn.Module]:
    return [part for part in layer.children() if type(part) is nn.MultiheadAttention]


def _takes_shared_masks(layer: nn.Module) -> bool:
    return is_class(layer, "transformers", *MASK_DECODER_LAYERS) and bool(_attentions(layer))


def announce_attentions(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own code, and tell the parts inside it if it returns their weights."""
    if not named_arguments(module, args, kwargs).get("output_attentions"):
        return type(module).forward(module, *args, **kwargs)
    token = attentions_wanted.set(True)
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        attentions_wanted.reset(token)


def attend_to_pixels(attention: nn.MultiheadAttention, *args: Any, **kwargs: Any) -> Any:
    """Leave out the weights, which nothing reads, and take one mask (B, Q, S) for all heads."""
    arguments = named_arguments(attention, args, kwargs)
    queries, mask = arguments["query"], arguments.get("attn_mask")  # (Q, B, C)
    if mask is not None and mask.dim() == 3 and len(mask) == queries.shape[1]:
        bias = torch.zeros_like(mask, dtype=queries.dtype).masked_fill_(mask, -torch.inf)
        arguments["attn_mask"] = bias[:, None].expand(-1, attention.num_heads, -1, -1).flatten(0, 1)
    if not (has_hooks(attention) or are_attentions_wanted()):
        arguments["need_weights"] = False
    return nn.MultiheadAttention.forward(attention, **arguments)


def convolve_channels_last(layers: nn.Module, maps: Tensor) -> Tensor:
    """Keep the FPN's maps (B, C, H, W) in the layout of the encoder's, which saves copies."""
    return type(layers).forward(layers, maps.contiguous(memory_format=torch.channels_last))


def predict_masks(
    predictor: Any, outputs: Tensor, pixel_embeddings: Tensor, attention_mask_target_size: Any
) -> tuple[Tensor, Tensor]:
    """Return mask logits (B, Q, H, W), and the next layer's attention mask (B, Q, h w).

    The library repeats that mask for each head, and makes several copies of it in floats and ints.
    """
    require(not has_hooks(predictor), predictor, "a hook may read its attention mask")
    embeddings = predictor.mask_embedder(outputs.transpose(0, 1))
    masks = (embeddings @ pixel_embeddings.flatten(2)).unflatten(2, pixel_embeddings.shape[2:])
    # With one channel, a CPU does not copy the maps to another layout first.
    planes = masks.detach().flatten(0, 1)[:, None]
    resized = F.interpolate(planes, attention_mask_target_size, mode="bilinear")
    return masks, resized.view(*masks.shape[:2], -1).sigmoid() < 0.5


def fuse_image_and_text(
    fusion: Any,
    vision_features: Tensor,
    text_features: Tensor,
    vision_attention_mask: Tensor | None = None,
    text_attention_mask: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Let S image tokens and T text tokens, of C channels, attend to each other in H heads of D.

    The library projects every image token to H D = 4 C channels twice, and back once. Those three
    products are linear, so they are applied to the text's side, where tokens are few.
    """
    honour_hooks(fusion)
    names = "vision", "text", "values_vision", "values_text", "out_vision", "out_text"
    layers = [plain_linear(getattr(fusion, f"{name}_proj")) for name in names]
    require(not unused_parts(fusion, layers), fusion, "it has parts that we would skip")
    require(not (fusion.training and fusion.dropout), fusion, "it has dropout")
    image_query, text_key, image_value, text_value, image_output, text_output = layers
    heads = fusion.num_heads, -1

    keys = text_key(text_features).unflatten(2, heads) * fusion.scale  # (B, T, H, D)
    folded_keys = torch.einsum("bthd,hdc->bhtc", keys, image_query.weight.unflatten(0, heads))
    biases = torch.einsum("bthd,hd->bht", keys, image_query.bias.unflatten(0, heads))
    logits = torch.baddbmm(
        biases.flatten(1)[..., None], folded_keys.flatten(1, 2), vision_features.mT
    )
    logits = (logits - logits.max()).clamp(min=LOWEST_FUSION_LOGIT).unflatten(1, heads)
    over_image = over_text = logits  # (B, H, T, S)
    if vision_attention_mask is not None:
        over_image = logits.masked_fill(vision_attention_mask[:, None, None], -torch.inf)
    if text_attention_mask is not None:
        over_text = logits.masked_fill(text_attention_mask[:, None, :, None], -torch.inf)
    over_image, over_text = over_image.softmax(dim=3), over_text.softmax(dim=2)

    values = text_value(text_features).unflatten(2, heads)
    folded_values = torch.einsum("bthd,chd->bhtc", values, image_output.weight.unflatten(1, heads))
    image_update = torch.baddbmm(
        image_output.bias, over_text.flatten(1, 2).mT, folded_values.flatten(1, 2)
    )
    pooled = (over_image.flatten(1, 2) @ vision_features).unflatten(1, heads)  # (B, H, T, C)
    values = torch.einsum("bhtc,hdc->bthd", pooled, image_value.weight.unflatten(0, heads))
    text_update = text_output(values.flatten(2) + image_value.bias)  # each row of weights sums to 1
    return (image_update, over_text.flatten(0, 1).mT), (text_update, over_image.flatten(0, 1))
