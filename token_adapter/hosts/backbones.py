"""The hosts of backbones' blocks: Swins, plain ViTs, and ViTs with windows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.blocks.hiera import HieraView
from token_adapter.blocks.hooks import honour_hooks
from token_adapter.blocks.mixed import MixedView
from token_adapter.blocks.mlp import feed_forward, is_library_class
from token_adapter.blocks.modules import SwinBlock, VitBlock
from token_adapter.blocks.swin import SwinView
from token_adapter.blocks.view import FeedForward, View
from token_adapter.blocks.vit import VitView
from token_adapter.hosts.host import (
    Arguments,
    Host,
    argument_names,
    named_arguments,
    part,
    plain_linear,
    require,
)
from token_adapter.ops.linear import Joined
from token_adapter.ops.relative_attention import RelativePositions
from token_adapter.ops.windows import Size


class Call(NamedTuple):
    """One call of a block."""

    tokens: Tensor  # in the library's own shape
    size: Size | None  # of the grid; None where only the patch embedding knows it
    arguments: Arguments


class BlockHost(Host, ABC):
    is_staged: ClassVar[bool] = True  # else it is one stack, between whose blocks models often read
    is_told_grid: ClassVar[bool] = True  # else only its patch embedding knows the size

    @abstractmethod
    def view(self, block: Any, call: Call) -> View:
        """Name the block's parts. Raises if it has any that we would not run."""

    def idle_view(self, block: nn.Module) -> View:
        """View and check a block outside a pass, where its dropout does not matter."""
        training, block.training = block.training, False
        try:
            return self.checked_view(
                block, lambda: self.view(block, Call(torch.empty(0), (1, 1), {}))
            )
        finally:
            block.training = training

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        """Read the arguments of the block's `forward`."""
        arguments = named_arguments(block, args, kwargs)
        self.refuse_attentions(block, arguments)
        mask = arguments.get("attention_mask", arguments.get("attn_mask"))
        is_masked = mask is not None or arguments.get("is_causal")
        require(not is_masked, block, "attention masks are not supported")
        if not self.is_told_grid:
            return Call(args[0], None, arguments)
        height, width = self.grid_size(block, args)
        return Call(args[0], (int(height), int(width)), arguments)

    def grid_size(self, block: Any, args: Sequence[Any]) -> Sequence[int]:
        """By default a block takes a grid (B, H, W, C)."""
        return args[0].shape[1:3]

    def flatten(self, tokens: Tensor) -> Tensor:
        """Map the library's shape to (B, T, C)."""
        return tokens.flatten(1, -2)

    def unflatten(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        return tokens.reshape(shape)

    def stages(self, blocks: list[nn.Module]) -> list[list[nn.Module]]:
        """Divide one list of blocks into stages. A block that is in none lies between two."""
        return [blocks]

    def parts(self, block: Any) -> dict[str, Any]:
        """Name the parts that every kind of view has, and see to the block's hooks."""
        outer, attention = part(block, "attn", "attention", "self_attn"), _attention(block)
        self.require_usual(outer)
        self.require_usual(attention)
        norm1 = part(block, "norm1", "layer_norm1", "layernorm_before")
        norm2 = part(block, "norm2", "layer_norm2", "layernorm_after")
        is_hooked = honour_hooks(block, norm1, norm2, block.mlp)
        mlp = feed_forward(block.mlp, type(block).__module__)
        projection = part(getattr(outer, "output", outer), "proj", "o_proj", "out_proj", "dense")
        return {
            "norm1": norm1,
            "qkv": _qkv(attention),
            "projection": plain_linear(projection),
            "norm2": norm2,
            "mlp": mlp,
            "scale": getattr(attention, "scale", getattr(attention, "scaling", None)),
            "layer_scales": _layer_scales(block),
            "drop_path": _drop_path(block) if block.training else 0.0,
            "whole": is_hooked or not (isinstance(mlp, FeedForward) or is_library_class(block.mlp)),
        }


def _attention(block: nn.Module) -> Any:
    attention = part(block, "attn", "attention", "self_attn")
    return getattr(attention, "attention", attention)  # DINOv2 before transformers 5.18 nests it


def _heads(block: nn.Module) -> int:
    return part(_attention(block), "num_heads", "num_attention_heads")


def _qkv(attention: Any) -> nn.Linear | Joined:
    if hasattr(attention, "qkv"):
        return plain_linear(attention.qkv)
    layers = [part(attention, f"{name[0]}_proj", name) for name in ("query", "key", "value")]
    return Joined(tuple(plain_linear(layer) for layer in layers))


def _layer_scales(block: Any) -> tuple[Tensor, Tensor] | None:
    if hasattr(block, "layer_scale1"):
        return block.layer_scale1.lambda1, block.layer_scale2.lambda1
    has_scales = hasattr(block, "ls1") and hasattr(block.ls1, "gamma")
    return (block.ls1.gamma, block.ls2.gamma) if has_scales else None


def _drop_path(block: nn.Module) -> float:
    """Return the rate of stochastic depth, the only random part that our blocks have."""
    names = "dropout", "attention_dropout", "dropout_prob"
    rates = [getattr(_attention(block), name, 0.0) for name in names]
    rates += [module.p for module in block.modules() if isinstance(module, nn.Dropout)]
    require(not any(rates), block, "it has dropout; call .eval() or set the dropout to 0")
    for name in ("drop_path", "drop_path1", "stochastic_depth"):
        if (drop_path := getattr(block, name, None)) is not None:
            return getattr(drop_path, "drop_prob", getattr(drop_path, "p", 0.0))
    return 0.0


class OwnSwin(BlockHost):
    library = "token_adapter"
    block_class: ClassVar[type[nn.Module]] = SwinBlock

    def recognises(self, module: Any) -> bool:
        return type(module).forward is self.block_class.forward

    def view(self, block: Any, call: Call) -> View:
        for layer in (block.attn.qkv, block.attn.proj):
            plain_linear(layer)
        return block.view()


class OwnVit(OwnSwin):
    block_class, is_staged = VitBlock, False

    def grid_size(self, block: Any, args: Sequence[Any]) -> Sequence[int]:
        return args[1]


class Swin(BlockHost):
    rolls_first: ClassVar[bool] = False  # and pads afterwards

    @abstractmethod
    def windows(self, block: Any, call: Any) -> tuple[Size, Size]:
        """Return the window and its shift on the grid of `call`."""

    def view(self, block: Any, call: Call) -> SwinView:
        parts, attention = self.parts(block), _attention(block)
        table = getattr(attention, "relative_position_bias", attention).relative_position_bias_table
        window, shift = self.windows(block, call)
        return SwinView(
            **parts, bias_table=table, window=window, shift=shift, rolls_first=self.rolls_first
        )


class TimmSwin(Swin):
    library, classes, attention_classes = "timm", ("SwinTransformerBlock",), ("WindowAttention",)
    rolls_first = True

    def windows(self, block: Any, call: Any) -> tuple[Size, Size]:
        return tuple(block.window_size), tuple(block.shift_size)


class TorchvisionSwin(Swin):
    library, classes = "torchvision", ("SwinTransformerBlock",)
    attention_classes = ("ShiftedWindowAttention",)

    def windows(self, block: Any, call: Any) -> tuple[Size, Size]:
        """An axis that fits in one window is not shifted."""
        window, shift = block.attn.window_size, block.attn.shift_size
        down, across = (shift[axis] if call.size[axis] > window[axis] else 0 for axis in (0, 1))
        return tuple(window), (down, across)


class TransformersSwin(Swin):
    classes, attention_classes, tuple_length = ("SwinLayer",), ("SwinAttention",), 2

    def grid_size(self, block: Any, args: Sequence[Any]) -> Sequence[int]:
        return args[1]

    def windows(self, block: Any, call: Any) -> tuple[Size, Size]:
        """SwinModel shifts neither axis once one fits in a window. SwinBackbone always does."""
        window = tuple(block.attention.relative_position_bias.window_size)
        shifts = call.arguments.get("always_partition") or min(call.size) > window[0]
        shift = int(block.shift_size) if shifts else 0
        return window, (shift, shift)


class CheckoutSwin(Swin):
    """The Swin that MaskDINO, Mask2Former and their forks carry in their own source."""

    library = ""

    def recognises(self, module: Any) -> bool:
        """It has no package name, so it is known by its parts and its signature."""
        return (
            dict(module.named_children()).keys() == {"norm1", "attn", "drop_path", "norm2", "mlp"}
            and {name.split(".")[0] for name, _ in module.attn.named_parameters()}
            == {"relative_position_bias_table", "qkv", "proj"}
            and argument_names(module) == ["x", "mask_matrix"]
        )

    def grid_size(self, block: Any, args: Sequence[Any]) -> Sequence[int]:
        return block.H, block.W  # its stage writes them on each block before calling it

    def windows(self, block: Any, call: Any) -> tuple[Size, Size]:
        return (block.window_size, block.window_size), (block.shift_size, block.shift_size)


class TransformersVit(BlockHost):
    VITS = "ViT", "DeiT", "Dinov2", "Dinov2WithRegisters", "DINOv3ViT"
    TOWERS = "CLIP", "OwlViT", "Owlv2", "Siglip"

    is_staged = is_told_grid = False
    classes = (*(f"{name}Layer" for name in VITS), *(f"{name}EncoderLayer" for name in TOWERS))
    attention_classes = tuple(
        name + kind for name in VITS + TOWERS for kind in ("Attention", "SelfAttention")
    )

    def recognises(self, module: Any) -> bool:
        if not super().recognises(module):
            return False
        # A text tower has blocks of the same class.
        return not hasattr(module, "self_attn") or hasattr(module.self_attn.config, "patch_size")

    def view(self, block: Any, call: Call) -> VitView:
        angles = call.arguments.get("position_embeddings")  # DINOv3's cosines and sines
        rotary = None if angles is None else torch.cat(angles, dim=1)[None]
        return VitView(**self.parts(block), heads=_heads(block), rotary=rotary)


class TimmVit(TransformersVit):
    library, classes, attention_classes = "timm", ("Block",), ("Attention",)

    def recognises(self, module: Any) -> bool:
        # Many of timm's families have a `Block` of their own.
        return type(module).__module__.endswith("vision_transformer") and super().recognises(module)


class Sam(BlockHost):
    classes, is_staged = ("SamVisionLayer",), False
    attention_classes: ClassVar[Sequence[str]] = "SamVisionAttention", "SamVisionSdpaAttention"
    view_class: ClassVar[type[MixedView]] = MixedView

    def view(self, block: Any, call: Call) -> Any:
        has_convolutions = getattr(block, "use_residual_block", False)
        require(not has_convolutions, block, "it ends in a convolutional residual block")
        attention, positions = _attention(block), None
        if hasattr(attention, "rel_pos_h"):
            positions = RelativePositions(attention.rel_pos_h, attention.rel_pos_w)
        window = (block.window_size, block.window_size) if block.window_size else None
        return self.view_class(
            **self.parts(block), heads=_heads(block), window=window, positions=positions
        )


class VitDet(Sam):
    """Its tokens are channels first."""

    classes, attention_classes, tuple_length = ("VitDetLayer",), ("VitDetAttention",), 1

    def grid_size(self, block: Any, args: Sequence[Any]) -> Sequence[int]:
        return args[0].shape[2:]

    def flatten(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(2).transpose(1, 2)

    def unflatten(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        return tokens.transpose(1, 2).reshape(shape)


class Detectron2VitDet(Sam):
    library, classes, attention_classes = "detectron2", ("Block",), ("Attention",)

    def recognises(self, module: Any) -> bool:
        return type(module).__module__.endswith(".vit") and super().recognises(module)


class Hiera(Sam):
    """SAM 2's blocks are in one list. One that widens the tokens, and pools them, opens a stage."""

    classes, attention_classes = ("Sam2MultiScaleBlock",), ("Sam2MultiScaleAttention",)
    is_staged, view_class = True, HieraView
    ignored = ("proj",)  # the shortcut of a block between stages

    def stages(self, blocks: list[nn.Module]) -> list[list[nn.Module]]:
        stages: list[list[nn.Module]] = [[]]
        for block in blocks:
            if block.query_stride or block.dim != block.dim_out:
                stages.append([])
            else:
                stages[-1].append(block)
        return stages


def run_between_stages(host: BlockHost, block: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run one of Hiera's pooling blocks on our operations."""
    require(block.dim != block.dim_out, block, "it pools its queries, but not its input")
    call, stride = host.unpack(block, *args, **kwargs), block.query_stride or 1
    view: Any = host.view(block, call)
    stride = (stride, stride) if isinstance(stride, int) else tuple(stride)
    return view.pooling(call.tokens, plain_linear(block.proj), stride)


BLOCK_HOSTS = (
    OwnSwin(),
    OwnVit(),
    TimmSwin(),
    TimmVit(),
    TorchvisionSwin(),
    TransformersSwin(),
    TransformersVit(),
    Sam(),
    VitDet(),
    Detectron2VitDet(),
    Hiera(),
    CheckoutSwin(),
)
