"""Swin and the plain ViTs of transformers."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from token_adapter.blocks.hooks import wants_attentions
from token_adapter.blocks.swin import SwinView
from token_adapter.blocks.vit import VitView
from token_adapter.hosts.host import (
    PLAIN,
    STAGED,
    Call,
    Host,
    called_parts,
    drop_rate,
    joined,
    plain_linear,
    require,
    usual,
)
from token_adapter.ops.backend import is_recording

# True while a module runs that was asked for attention weights, and does not tell its parts.
attentions_wanted = ContextVar("attentions_wanted", default=False)


def are_attentions_wanted() -> bool:
    return not is_recording() and (wants_attentions() or attentions_wanted.get())


def refuse_attentions(block: nn.Module, asked: bool = False) -> None:
    asked = asked or are_attentions_wanted()
    require(not asked, block, "it has no attention weights to return (output_attentions)")


def _shared_parts(block: Any, norm1: nn.Module, norm2: nn.Module) -> dict[str, Any]:
    attention = usual(
        block.attention, "transformers", type(block).__name__.replace("Layer", "Attention")
    )
    drop_path = getattr(block, "drop_path", nn.Identity())
    return {
        **called_parts(block, norm1, norm2, block.mlp),
        "qkv": joined(attention.q_proj, attention.k_proj, attention.v_proj),
        "projection": plain_linear(attention.o_proj),
        "scale": attention.scaling,
        "drop_path": drop_rate(block, drop_path, attention.attention_dropout),
    }


class Swin(Host):
    layout, library, classes = STAGED, "transformers", ("SwinLayer",)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        refuse_attentions(block)
        tokens, (height, width) = args[:2]
        return Call(tokens, (int(height), int(width)), kwargs.get("always_partition", False))

    def view(self, block: Any, call: Call) -> SwinView:
        parts = _shared_parts(block, block.layernorm_before, block.layernorm_after)
        bias = block.attention.relative_position_bias
        assert call.size is not None
        # SwinModel shifts neither axis once one of them fits in a window. SwinBackbone always does.
        shift = (
            int(block.shift_size)
            if call.always_shifts or min(call.size) > bias.window_size[0]
            else 0
        )
        return SwinView(
            **parts,
            bias_table=bias.relative_position_bias_table,
            window=tuple(bias.window_size),
            shift=(shift, shift),
        )

    def pack(self, tokens: Tensor) -> Any:
        return tokens, None  # no attention weights


class Vit(Host):
    layout, library, is_told_grid = PLAIN, "transformers", False
    classes: ClassVar[tuple[str, ...]] = ("ViTLayer", "DeiTLayer")

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        refuse_attentions(block)
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        require(mask is None, block, "attention masks are not supported")
        return Call(args[0], None)

    def view(self, block: Any, call: Call) -> VitView:
        parts = _shared_parts(block, block.layernorm_before, block.layernorm_after)
        return VitView(**parts, heads=block.attention.num_attention_heads)


class Dinov2(Vit):
    classes = ("Dinov2Layer", "Dinov2WithRegistersLayer")

    def view(self, block: Any, call: Call) -> VitView:
        scales = block.layer_scale1.lambda1, block.layer_scale2.lambda1
        if hasattr(block.attention, "q_proj"):  # from 5.18 on
            parts = _shared_parts(block, block.norm1, block.norm2)
            return VitView(**parts, layer_scales=scales, heads=block.attention.num_attention_heads)
        family = type(block).__name__.removesuffix("Layer")
        outer = usual(block.attention, self.library, f"{family}Attention")
        attention = usual(outer.attention, self.library, f"{family}SelfAttention")
        return VitView(
            **called_parts(block, block.norm1, block.norm2, block.mlp),
            qkv=joined(attention.query, attention.key, attention.value),
            projection=plain_linear(block.attention.output.dense),
            layer_scales=scales,
            drop_path=drop_rate(block, block.drop_path, attention.dropout_prob),
            heads=attention.num_attention_heads,
        )


class Dinov3(Vit):
    classes = ("DINOv3ViTLayer",)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        rotary = torch.cat(kwargs.get("position_embeddings") or args[2], dim=1)[None]
        return super().unpack(block, *args, **kwargs)._replace(rotary=rotary)

    def view(self, block: Any, call: Call) -> VitView:
        attention = usual(block.attention, self.library, "DINOv3ViTAttention")
        return VitView(
            **called_parts(block, block.norm1, block.norm2, block.mlp),
            qkv=joined(attention.q_proj, attention.k_proj, attention.v_proj),
            projection=plain_linear(attention.o_proj),
            layer_scales=(block.layer_scale1.lambda1, block.layer_scale2.lambda1),
            drop_path=drop_rate(block, block.drop_path, attention.dropout),
            heads=attention.num_heads,
            rotary=call.rotary,
        )


class VisionTower(Vit):
    classes = tuple(f"{family}EncoderLayer" for family in ("CLIP", "OwlViT", "Owlv2", "Siglip"))

    def recognises(self, module: Any) -> bool:
        # The text tower has blocks of the same class.
        return super().recognises(module) and hasattr(module.self_attn.config, "patch_size")

    def view(self, block: Any, call: Call) -> VitView:
        name = type(block).__name__.replace("EncoderLayer", "Attention")
        attention = usual(block.self_attn, self.library, name)
        return VitView(
            **called_parts(block, block.layer_norm1, block.layer_norm2, block.mlp),
            qkv=joined(attention.q_proj, attention.k_proj, attention.v_proj),
            projection=plain_linear(attention.out_proj),
            drop_path=drop_rate(block, block, attention.dropout),
            heads=attention.num_heads,
            scale=attention.scale,
        )
