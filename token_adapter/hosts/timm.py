"""Swin, ViT, DeiT and DINOv2 from timm."""

from __future__ import annotations

from typing import Any

from torch import nn

from token_adapter.blocks.swin import SwinView
from token_adapter.blocks.vit import VitView
from token_adapter.hosts.host import (
    PLAIN,
    STAGED,
    Call,
    Host,
    called_parts,
    drop_rate,
    plain_linear,
    require,
    usual,
)


def shared_parts(block: Any, drop_path: nn.Module) -> dict[str, Any]:
    """The names that timm and the original Swin code have in common."""
    return {
        **called_parts(block, block.norm1, block.norm2, block.mlp),
        "qkv": plain_linear(block.attn.qkv),
        "projection": plain_linear(block.attn.proj),
        "scale": block.attn.scale,
        "drop_path": drop_rate(block, drop_path),
    }


class Swin(Host):
    layout, library, classes = STAGED, "timm", ("SwinTransformerBlock",)

    def view(self, block: Any, call: Call) -> SwinView:
        usual(block.attn, "timm", "WindowAttention")
        return SwinView(
            **shared_parts(block, block.drop_path1),
            bias_table=block.attn.relative_position_bias_table,
            window=tuple(block.window_size),
            shift=tuple(block.shift_size),
            rolls_first=True,
        )


class Vit(Host):
    layout, library, classes = PLAIN, "timm", ("Block",)
    is_told_grid = False

    def recognises(self, module: nn.Module) -> bool:
        # Many of timm's families have a `Block` of their own.
        return super().recognises(module) and type(module).__module__.endswith("vision_transformer")

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        masked = len(args) > 1 or kwargs.get("attn_mask") is not None or kwargs.get("is_causal")
        require(not masked, block, "attention masks are not supported")
        return Call(args[0], None)

    def view(self, block: Any, call: Call) -> VitView:
        attention = usual(block.attn, "timm", "Attention")
        return VitView(
            **shared_parts(block, block.drop_path1),
            heads=attention.num_heads,
            layer_scales=(block.ls1.gamma, block.ls2.gamma)
            if hasattr(block.ls1, "gamma")
            else None,
        )
