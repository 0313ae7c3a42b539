"""Swin, ViT, DeiT and DINOv2 from timm."""

from __future__ import annotations

from typing import Any

from torch import nn

from token_adapter.hosts.libraries.host import (
    Call,
    Host,
    drop_rate,
    feed_forward,
    is_class,
    plain,
    require,
)
from token_adapter.hosts.swin import SwinView
from token_adapter.hosts.vit import VitView


def shared_parts(block: Any, drop_path: nn.Module) -> dict[str, Any]:
    """The names that timm and the original Swin code have in common."""
    return {
        "norm1": block.norm1,
        "qkv": plain(block.attn.qkv),
        "projection": plain(block.attn.proj),
        "norm2": block.norm2,
        "mlp": feed_forward(block.mlp),
        "scale": block.attn.scale,
        "drop_path": drop_rate(block, drop_path),
    }


class Swin(Host):
    is_swin, library, classes = True, "timm", ("SwinTransformerBlock",)

    def view(self, block: Any, call: Call) -> SwinView:
        return SwinView(
            **shared_parts(block, block.drop_path1),
            bias_table=block.attn.relative_position_bias_table,
            window=tuple(block.window_size),
            shift=tuple(block.shift_size),
            rolls_first=True,
        )


class Vit(Host):
    is_swin, library, classes = False, "timm", ("Block",)

    def recognises(self, module: nn.Module) -> bool:
        # Many of timm's families have a `Block` of their own.
        return super().recognises(module) and type(module).__module__.endswith("vision_transformer")

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        masked = len(args) > 1 or kwargs.get("attn_mask") is not None or kwargs.get("is_causal")
        require(not masked, block, "attention masks are not supported")
        return Call(args[0], None)

    def view(self, block: Any, call: Call) -> VitView:
        attention = block.attn
        require(is_class(attention, "timm", "Attention"), block, "its attention is not the usual")
        norms = [getattr(attention, name, nn.Identity()) for name in ("q_norm", "k_norm", "norm")]
        require(all(type(n) is nn.Identity for n in norms), block, "its attention has norms inside")
        return VitView(
            **shared_parts(block, block.drop_path1),
            heads=attention.num_heads,
            layer_scales=(block.ls1.gamma, block.ls2.gamma)
            if hasattr(block.ls1, "gamma")
            else None,
        )
