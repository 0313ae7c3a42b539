"""Swin from torchvision."""

from __future__ import annotations

from typing import Any

from token_adapter.blocks.mlp import is_class
from token_adapter.blocks.swin import SwinView
from token_adapter.hosts.host import (
    STAGED,
    Call,
    Host,
    called_parts,
    drop_rate,
    plain_linear,
    require,
)


class Swin(Host):
    layout, library, classes = STAGED, "torchvision", ("SwinTransformerBlock",)

    def view(self, block: Any, call: Call) -> SwinView:
        attention, window = block.attn, block.attn.window_size
        is_flat = is_class(attention, "torchvision", "ShiftedWindowAttention")
        require(is_flat, block, "its attention is not the 2-D one of Swin V1")
        assert call.size is not None
        # An axis that fits in one window is not shifted.
        down, across = (attention.shift_size[i] * (call.size[i] > window[i]) for i in (0, 1))
        dropouts = attention.dropout, attention.attention_dropout
        return SwinView(
            **called_parts(block, block.norm1, block.norm2, block.mlp),
            qkv=plain_linear(attention.qkv),
            projection=plain_linear(attention.proj),
            drop_path=drop_rate(block, block.stochastic_depth, *dropouts),
            bias_table=attention.relative_position_bias_table,
            window=tuple(window),
            shift=(down, across),
        )
