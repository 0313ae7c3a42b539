"""Swin from torchvision."""

from __future__ import annotations

from typing import Any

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


class Swin(Host):
    is_swin, library, classes = True, "torchvision", ("SwinTransformerBlock",)

    def view(self, block: Any, call: Call) -> SwinView:
        attention, window = block.attn, block.attn.window_size
        is_flat = is_class(attention, "torchvision", "ShiftedWindowAttention")
        require(is_flat, block, "its attention is not the 2-D one of Swin V1")
        assert call.size is not None
        # An axis that fits in one window is not shifted.
        down, across = (attention.shift_size[i] * (call.size[i] > window[i]) for i in (0, 1))
        dropouts = attention.dropout, attention.attention_dropout
        return SwinView(
            norm1=block.norm1,
            qkv=plain(attention.qkv),
            projection=plain(attention.proj),
            norm2=block.norm2,
            mlp=feed_forward(block.mlp),
            drop_path=drop_rate(block, block.stochastic_depth, *dropouts),
            bias_table=attention.relative_position_bias_table,
            window=tuple(window),
            shift=(down, across),
        )
