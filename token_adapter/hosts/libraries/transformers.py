"""Swin, ViT, DeiT and DINOv2 from transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from token_adapter.hosts.libraries.host import (
    Call,
    Host,
    drop_rate,
    feed_forward,
    joined,
    plain,
    require,
)
from token_adapter.hosts.swin import SwinView
from token_adapter.hosts.vit import VitView


def _shared_parts(block: Any) -> dict[str, Any]:
    attention = block.attention
    require(hasattr(attention, "q_proj"), block, "this needs a newer transformers, such as 5.17")
    drop_path = getattr(block, "drop_path", nn.Identity())
    return {
        "norm1": block.layernorm_before,
        "qkv": joined(attention.q_proj, attention.k_proj, attention.v_proj),
        "projection": plain(attention.o_proj),
        "norm2": block.layernorm_after,
        "mlp": feed_forward(block.mlp),
        "scale": attention.scaling,
        "drop_path": drop_rate(block, drop_path, attention.attention_dropout),
    }


class Swin(Host):
    is_swin, library, classes = True, "transformers", ("SwinLayer",)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        tokens, (height, width) = args[:2]
        return Call(tokens, (int(height), int(width)), kwargs.get("always_partition", False))

    def view(self, block: Any, call: Call) -> SwinView:
        parts, bias = _shared_parts(block), block.attention.relative_position_bias
        assert call.size is not None
        # SwinModel shifts neither axis once one of them fits in a window. SwinBackbone always does.
        shift = int(block.shift_size) * (call.always_shifts or min(call.size) > bias.window_size[0])
        return SwinView(
            **parts,
            bias_table=bias.relative_position_bias_table,
            window=tuple(bias.window_size),
            shift=(shift, shift),
        )

    def pack(self, tokens: Tensor) -> Any:
        return tokens, None  # no attention weights


class Vit(Host):
    is_swin, library = False, "transformers"
    classes = ("ViTLayer", "DeiTLayer")

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        require(mask is None, block, "attention masks are not supported")
        return Call(args[0], None)

    def view(self, block: Any, call: Call) -> VitView:
        return VitView(**_shared_parts(block), heads=block.attention.num_attention_heads)


class Dinov2(Vit):
    classes = ("Dinov2Layer", "Dinov2WithRegistersLayer")

    def view(self, block: Any, call: Call) -> VitView:
        attention = block.attention.attention
        return VitView(
            norm1=block.norm1,
            qkv=joined(attention.query, attention.key, attention.value),
            projection=plain(block.attention.output.dense),
            norm2=block.norm2,
            mlp=feed_forward(block.mlp),
            layer_scales=(block.layer_scale1.lambda1, block.layer_scale2.lambda1),
            drop_path=drop_rate(block, block.drop_path, attention.dropout_prob),
            heads=attention.num_attention_heads,
        )
