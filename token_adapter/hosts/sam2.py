"""Hiera, the image encoder of transformers' SAM 2."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from token_adapter.blocks.hiera import HieraView
from token_adapter.hosts.host import STAGED, Call, Host, called_parts, plain_linear, require, usual
from token_adapter.hosts.transformers import refuse_attentions


class Hiera(Host):
    """Its blocks are in one list. One that widens the tokens, and pools them, opens a stage."""

    layout, library, classes = STAGED, "transformers", ("Sam2MultiScaleBlock",)
    ignored = ("proj",)  # the shortcut of a block between stages

    def stages(self, blocks: list[nn.Module]) -> list[list[nn.Module]]:
        stages: list[list[nn.Module]] = [[]]
        for block in blocks:
            if block.query_stride or block.dim != block.dim_out:
                stages.append([])
            else:
                stages[-1].append(block)
        return stages

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        refuse_attentions(block)
        return super().unpack(block, *args)

    def view(self, block: Any, call: Call) -> HieraView:
        attention = usual(block.attn, self.library, "Sam2MultiScaleAttention")
        return HieraView(
            **called_parts(block, block.layer_norm1, block.layer_norm2, block.mlp),
            qkv=plain_linear(attention.qkv),
            projection=plain_linear(attention.proj),
            heads=attention.num_attention_heads,
            scale=attention.scale,
            window=(block.window_size, block.window_size) if block.window_size else None,
            positions=None,
        )

    def between_stages(self, block: Any, call: Call) -> Tensor:
        require(block.dim != block.dim_out, block, "it pools its queries, but not its input")
        stride = block.query_stride or (1, 1)
        rows, columns = (stride, stride) if isinstance(stride, int) else stride
        return self.view(block, call).pooling(
            call.tokens, plain_linear(block.proj), (rows, columns)
        )
