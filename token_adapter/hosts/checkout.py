"""The Swin that MaskDINO, Mask2Former and their forks carry in their own source."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from token_adapter.blocks.swin import SwinView
from token_adapter.hosts.host import STAGED, Call, Host
from token_adapter.hosts.timm import shared_parts

_PARTS = {"norm1", "attn", "drop_path", "norm2", "mlp"}
_ATTENTION = {"relative_position_bias_table", "qkv", "proj"}


class Swin(Host):
    layout = STAGED

    def recognises(self, module: nn.Module) -> bool:
        """It has no package name, so it is known by its parts and its signature."""
        parts = dict(module.named_children())
        return (
            parts.keys() == _PARTS
            and {name.split(".")[0] for name, _ in parts["attn"].named_parameters()} == _ATTENTION
            and list(inspect.signature(type(module).forward).parameters)[1:] == ["x", "mask_matrix"]
        )

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        # Its stage writes the grid's size on each block before calling it.
        return Call(args[0], (int(block.H), int(block.W)))

    def view(self, block: Any, call: Call) -> SwinView:
        return SwinView(
            **shared_parts(block, block.drop_path),
            bias_table=block.attn.relative_position_bias_table,
            window=(block.window_size, block.window_size),
            shift=(block.shift_size, block.shift_size),
        )
