"""SAM's encoder and ViTDet: from transformers, and from Detectron2's main branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from token_adapter.blocks.mixed import MixedView
from token_adapter.hosts.host import (
    PLAIN,
    Call,
    Host,
    called_parts,
    drop_rate,
    plain_linear,
    require,
    usual,
)
from token_adapter.hosts.transformers import refuse_attentions
from token_adapter.ops.relative_attention import RelativePositions


def _view(block: Any, attention: Any, heads: int, norms: Sequence[Any], drop: float) -> MixedView:
    has_convolutions = getattr(block, "use_residual_block", False)
    require(not has_convolutions, block, "it ends in a convolutional residual block")
    has_positions = hasattr(attention, "rel_pos_h")
    return MixedView(
        **called_parts(block, norms[0], norms[1], block.mlp),
        qkv=plain_linear(attention.qkv),
        projection=plain_linear(attention.proj),
        drop_path=drop,
        heads=heads,
        scale=attention.scale,
        window=(block.window_size, block.window_size) if block.window_size else None,
        positions=RelativePositions(attention.rel_pos_h, attention.rel_pos_w)
        if has_positions
        else None,
    )


class Sam(Host):
    layout, library, classes = PLAIN, "transformers", ("SamVisionLayer",)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        refuse_attentions(block)
        return super().unpack(block, *args)

    def view(self, block: Any, call: Call) -> MixedView:
        attention = usual(block.attn, self.library, "SamVisionAttention", "SamVisionSdpaAttention")
        norms = block.layer_norm1, block.layer_norm2
        return _view(
            block,
            attention,
            attention.num_attention_heads,
            norms,
            drop_rate(block, block, attention.dropout),
        )


class VitDet(Host):
    """Its tokens are channels first."""

    layout, library, classes = PLAIN, "transformers", ("VitDetLayer",)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        refuse_attentions(block, any(args[1:]) or kwargs.get("output_attentions", False))
        return Call(args[0], (int(args[0].shape[2]), int(args[0].shape[3])))

    def view(self, block: Any, call: Call) -> MixedView:
        attention = usual(block.attention, self.library, "VitDetAttention")
        norms = block.norm1, block.norm2
        return _view(
            block, attention, attention.num_heads, norms, drop_rate(block, block.drop_path)
        )

    def flatten(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(2).transpose(1, 2)

    def unflatten(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        return tokens.transpose(1, 2).reshape(shape)

    def pack(self, tokens: Tensor) -> Any:
        return (tokens,)


class Detectron2VitDet(Host):
    layout, library, classes = PLAIN, "detectron2", ("Block",)

    def recognises(self, module: Any) -> bool:
        return super().recognises(module) and type(module).__module__.endswith(".vit")

    def view(self, block: Any, call: Call) -> MixedView:
        attention, norms = usual(block.attn, self.library, "Attention"), (block.norm1, block.norm2)
        return _view(
            block, attention, attention.num_heads, norms, drop_rate(block, block.drop_path)
        )
