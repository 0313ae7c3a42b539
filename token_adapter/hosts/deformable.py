"""The hosts of deformable encoders' layers, and of the deformable attention outside them."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F

from token_adapter.blocks.deformable import BoundAttention
from token_adapter.blocks.encoder import EncoderCall, EncoderView, PassCache
from token_adapter.blocks.hooks import has_hooks, honour_hooks
from token_adapter.blocks.mlp import is_class
from token_adapter.blocks.view import FeedForward
from token_adapter.hosts.host import (
    Arguments,
    Host,
    argument_names,
    named_arguments,
    part,
    plain_linear,
    require,
)
from token_adapter.hosts.unused_parts import unused_parts
from token_adapter.ops.levels import stack_levels
from token_adapter.ops.linear import Activation
from token_adapter.ops.sizes import length

PROJECTIONS = "sampling_offsets", "attention_weights", "value_proj", "output_proj"
# The other names of the arguments of transformers' Mask2Former.
_ARGUMENTS = {
    "src": "hidden_states",
    "query": "hidden_states",
    "input_flatten": "encoder_hidden_states",
    "pos": "position_embeddings",
    "spatial_position_embeddings": "position_embeddings",
    "input_spatial_shapes": "spatial_shapes",
    "padding_mask": "attention_mask",
    "input_padding_mask": "attention_mask",
}


class EncoderHost(Host):
    ignored: ClassVar[tuple[str, ...]] = ("attn",)  # of an attention, which only samples
    mask_marks_padding: ClassVar[bool] = True  # else it marks the image
    is_interleaved: ClassVar[bool] = False  # other layers change the tokens between two of these

    def is_attention(self, module: nn.Module) -> bool:
        """Whether `module` is the family's deformable attention, or a subclass of it."""
        return any(kind.__name__ in self.attention_classes for kind in type(module).__mro__)

    def require_usual(self, attention: Any) -> None:
        super().require_usual(attention)
        projections = [plain_linear(getattr(attention, name)) for name in PROJECTIONS]
        skipped = ", ".join(unused_parts(attention, projections, self.ignored))
        require(not skipped, attention, f"our form of it would skip its {skipped}")
        offsets, logits, values, _ = projections
        points = attention.n_heads * attention.n_levels * attention.n_points
        is_usual = (
            all(projection.bias is not None for projection in projections)
            and (offsets.out_features, logits.out_features) == (2 * points, points)
            and values.in_features == values.out_features
        )
        require(is_usual, attention, "its projections do not have the usual sizes and biases")

    def view(self, layer: Any) -> EncoderView:
        """Name the layer's parts. Raises if it has any that we would not run."""
        self.require_usual(layer.self_attn)
        mlp = getattr(layer, "mlp", layer)
        is_usual = mlp is layer or is_class(mlp, "transformers", "DeformableDetrMLP")
        require(is_usual, layer, "its MLP is not the usual")
        activation = _activation(layer, part(mlp, "activation_fn", "activation"))
        fc1, fc2 = part(mlp, "fc1", "linear1"), part(mlp, "fc2", "linear2")
        return EncoderView(
            attention=layer.self_attn,
            norm1=part(layer, "self_attn_layer_norm", "norm1"),
            mlp=FeedForward(plain_linear(fc1), plain_linear(fc2), activation),
            norm2=part(layer, "final_layer_norm", "norm2"),
            dropouts=self.dropouts(layer, mlp),
        )

    def dropouts(self, layer: Any, mlp: Any) -> tuple[float, ...]:
        is_training = getattr(layer, "is_training", layer.training)  # OneFormer's config says
        return (layer.dropout, mlp.activation_dropout, mlp.dropout) if is_training else (0, 0, 0)

    def unpack(self, layer: Any, *args: Any, **kwargs: Any) -> EncoderCall:
        """Read the arguments of a layer's `forward`."""
        call = self._call(self._arguments(layer, args, kwargs))
        require(call.references.shape[-1] == 2, layer, "its reference points are boxes")
        return call

    def attend(self, attention: Any, *args: Any, **kwargs: Any) -> Any:
        """Do what the `forward` of an attention does, but for the weights that it may return."""
        self.require_usual(attention)
        honour_attention_hooks(attention)
        defer_to_compiled_op(attention)
        is_read = bool(self.library) and has_hooks(attention)
        require(not is_read, attention, "a hook may read its attention weights")
        arguments = self._arguments(attention, args, kwargs)
        call, values = self._call(arguments), arguments["encoder_hidden_states"]
        count = length(call.tokens.shape[1])
        bound = BoundAttention(attention, values, call.levels, count, call.padding)
        update = bound(call.tokens + call.positions, call.references)
        return (update, None) if self.library else update

    def _arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        given = named_arguments(module, args, kwargs)
        self.refuse_attentions(module, given)
        return {_ARGUMENTS.get(name, name): value for name, value in given.items()}

    def _call(self, arguments: Arguments) -> EncoderCall:
        tokens, references = arguments["hidden_states"], arguments["reference_points"]
        positions, mask = arguments.get("position_embeddings"), arguments.get("attention_mask")
        # The library makes the references once a pass, for all layers, so they carry its cache.
        if not hasattr(references, "token_adapter_cache"):
            references.token_adapter_cache = PassCache()
        sizes = arguments.get("spatial_shapes_list") or arguments["spatial_shapes"].tolist()
        return EncoderCall(
            tokens,
            (tokens.new_zeros(()) if positions is None else positions).expand_as(tokens),
            references,
            stack_levels(sizes),
            references.token_adapter_cache,
            mask if mask is None or self.mask_marks_padding else ~mask,
        )


class Own(EncoderHost):
    library, classes = "token_adapter", ("EncoderLayer",)

    def view(self, layer: Any) -> EncoderView:
        return layer.view()

    def unpack(self, layer: Any, *args: Any, **kwargs: Any) -> EncoderCall:
        return EncoderCall(*args)._replace(owns_tokens=True)


class Mask2Former(EncoderHost):
    classes = "Mask2FormerPixelDecoderEncoderLayer", "OneFormerPixelDecoderEncoderLayer"
    attention_classes = (
        "Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention",
        "OneFormerPixelDecoderEncoderMultiscaleDeformableAttention",
    )
    tuple_length = 1


class DeformableDetr(EncoderHost):
    classes = ("DeformableDetrEncoderLayer",)
    attention_classes = ("DeformableDetrMultiscaleDeformableAttention",)
    mask_marks_padding = False


class GroundingDino(EncoderHost):
    classes = "GroundingDinoDeformableLayer", "MMGroundingDinoDeformableLayer"
    attention_classes = (
        "GroundingDinoMultiscaleDeformableAttention",
        "MMGroundingDinoMultiscaleDeformableAttention",
    )
    mask_marks_padding, is_interleaved, tuple_length = False, True, 2


class Checkout(EncoderHost):
    """The `MSDeformAttn` that Deformable DETR, Mask2Former, MaskDINO and their forks carry.

    It has no package name, so it is known by its parts and its signature.
    """

    library, attention_classes, ignored = "", ("MSDeformAttn",), ()
    LAYER_PARTS = "self_attn dropout1 norm1 linear1 dropout2 linear2 dropout3 norm2"
    LAYER_ARGUMENTS = "src pos reference_points spatial_shapes level_start_index padding_mask"
    ATTENTION_ARGUMENTS = (
        "query reference_points input_flatten input_spatial_shapes input_level_start_index "
        "input_padding_mask"
    )

    def recognises(self, module: Any) -> bool:
        """Of any other layer, only the attention is replaced."""
        return (
            dict(module.named_children()).keys() == {*self.LAYER_PARTS.split()}
            and self.is_attention(module.self_attn)
            and argument_names(module) == self.LAYER_ARGUMENTS.split()
        )

    def require_usual(self, attention: Any) -> None:
        is_usual = type(attention).__bases__ == (nn.Module,)
        require(is_usual, attention, "its attention is not the usual")
        is_usual = argument_names(attention) == self.ATTENTION_ARGUMENTS.split()
        require(is_usual, attention, "its forward takes other arguments than the original's")
        super().require_usual(attention)

    def dropouts(self, layer: Any, mlp: Any) -> tuple[float, ...]:
        modules = layer.dropout1, layer.dropout2, layer.dropout3
        return tuple(dropout.p if dropout.training else 0 for dropout in modules)


ENCODER_HOSTS = Own(), Mask2Former(), DeformableDetr(), GroundingDino(), Checkout()


def _activation(layer: nn.Module, function: Any) -> Activation:
    if function is F.relu or type(function) is nn.ReLU:
        return "relu"
    is_gelu = function is F.gelu or is_class(function, "transformers", "GELUActivation")
    name = getattr(function, "__name__", type(function).__name__)
    require(is_gelu, layer, f"its activation, {name}, is neither ReLU nor GELU")
    return "gelu"


def honour_attention_hooks(attention: Any) -> None:
    """transformers may have put a kernel of its own in `attn`, which only samples."""
    samplers = [attention.attn] if hasattr(attention, "attn") else []
    honour_hooks(attention, *samplers)
    require(not any(map(has_hooks, samplers)), attention, "a hook on its attn would not run")


def defer_to_compiled_op(attention: Any) -> None:
    """With gradients we sample by `grid_sample`, which on a GPU is slower than a compiled op."""
    has_op = hasattr(sys.modules.get("MultiScaleDeformableAttention"), "ms_deform_attn_backward")
    has_op = "forward" in vars(attention.attn) if hasattr(attention, "attn") else has_op
    is_slower = has_op and torch.is_grad_enabled() and attention.value_proj.weight.is_cuda
    require(not is_slower, attention, "with gradients, its compiled op is faster")
