"""Where each family of models keeps the parts of its deformable encoder and attention."""

from __future__ import annotations

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.deformable import BoundAttention
from token_adapter.blocks.encoder import EncoderCall, EncoderView, PassCache
from token_adapter.blocks.hooks import has_hooks, honour_hooks
from token_adapter.blocks.mlp import is_class
from token_adapter.blocks.view import FeedForward
from token_adapter.hosts.host import plain_linear, require, usual
from token_adapter.hosts.transformers import refuse_attentions
from token_adapter.hosts.unused_parts import unused_parts
from token_adapter.ops.levels import Levels, stack_levels
from token_adapter.ops.linear import Activation
from token_adapter.ops.self_check import random_source
from token_adapter.ops.sizes import length

Arguments = Mapping[str, Any]  # of one call of a `forward`, by name
PROJECTIONS = "sampling_offsets", "attention_weights", "value_proj", "output_proj"
_CACHE = "token_adapter_cache"


class EncoderHost(ABC):
    library: ClassVar[str] = ""  # the top-level package
    is_interleaved: ClassVar[bool] = False  # other layers change the tokens between two of these

    @abstractmethod
    def is_layer(self, module: nn.Module) -> bool: ...

    @abstractmethod
    def view(self, layer: Any) -> EncoderView:
        """Name the layer's parts. Raises if it has any that we would not run."""

    @abstractmethod
    def unpack(self, layer: Any, *args: Any, **kwargs: Any) -> EncoderCall:
        """Read the arguments of the layer's `forward`."""

    def pack(self, tokens: Tensor) -> Any:
        """Return `tokens` as the layer's `forward` would."""
        return tokens

    def is_attention(self, module: nn.Module) -> bool:
        """Whether `module` is the family's deformable attention, or a subclass of it."""
        return False

    def check_attention(self, attention: Any) -> Any:
        """Return `attention`, or refuse a variant."""
        raise NotImplementedError

    def attend(self, attention: Any, *args: Any, **kwargs: Any) -> Any:
        """Do what the `forward` of an attention outside the encoder does."""
        raise NotImplementedError

    def trial_arguments(self, module: Any) -> tuple[Tensor, ...]:
        """Return small inputs for a layer or an attention, if its name does not prove its code."""
        return ()


class Own(EncoderHost):
    library = "token_adapter"

    def is_layer(self, module: nn.Module) -> bool:
        return is_class(module, self.library, "EncoderLayer")

    def view(self, layer: Any) -> EncoderView:
        return layer.view()

    def unpack(self, layer: Any, *args: Any, **kwargs: Any) -> EncoderCall:
        return EncoderCall(*args)._replace(owns_tokens=True)


class Mask2Former(EncoderHost):
    """The other families of transformers differ from it in a few names."""

    library = "transformers"
    layer_class = "Mask2FormerPixelDecoderEncoderLayer"
    attention_class = "Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention"
    positions_argument = "position_embeddings"
    mask_marks_padding = True  # else it marks the image

    def is_layer(self, module: nn.Module) -> bool:
        return is_class(module, self.library, self.layer_class)

    def is_attention(self, module: nn.Module) -> bool:
        return any(kind.__name__ == self.attention_class for kind in type(module).__mro__)

    def check_attention(self, attention: Any) -> Any:
        usual(attention, self.library, self.attention_class)
        return _with_usual_parts(attention, "attn")  # which only samples

    def view(self, layer: Any) -> EncoderView:
        mlp = getattr(layer, "mlp", layer)
        is_training = getattr(layer, "is_training", layer.training)  # OneFormer's config says
        return EncoderView(
            attention=self.check_attention(layer.self_attn),
            norm1=layer.self_attn_layer_norm,
            mlp=_feed_forward(layer, mlp.fc1, mlp.activation_fn, mlp.fc2),
            norm2=layer.final_layer_norm,
            attention_dropout=layer.dropout if is_training else 0.0,
            hidden_dropout=mlp.activation_dropout if is_training else 0.0,
            output_dropout=mlp.dropout if is_training else 0.0,
        )

    def unpack(self, layer: Any, *args: Any, **kwargs: Any) -> EncoderCall:
        arguments = named_arguments(layer, args, kwargs)
        refuse_attentions(layer, bool(arguments.get("output_attentions")))
        positions, references = (
            arguments.get(self.positions_argument),
            arguments["reference_points"],
        )
        levels, padding = self._levels_and_padding(arguments)
        return _call(layer, arguments["hidden_states"], positions, references, levels, padding)

    def pack(self, tokens: Tensor) -> Any:
        return (tokens,)

    def attend(self, attention: Any, *args: Any, **kwargs: Any) -> Any:
        _honour_attention_hooks(self.check_attention(attention))
        defer_to_compiled_op(attention)
        arguments = named_arguments(attention, args, kwargs)
        refuse_attentions(attention, arguments.get("output_attentions") or has_hooks(attention))
        queries, tokens = arguments["hidden_states"], arguments["encoder_hidden_states"]
        if (positions := arguments.get("position_embeddings")) is not None:
            queries = queries + positions
        levels, padding = self._levels_and_padding(arguments)
        bound = BoundAttention(attention, tokens, levels, length(queries.shape[1]), padding)
        return bound(queries, arguments["reference_points"]), None  # no attention weights

    def _levels_and_padding(self, arguments: Arguments) -> tuple[Levels, Tensor | None]:
        sizes = arguments.get("spatial_shapes_list") or arguments["spatial_shapes"].tolist()
        mask = arguments.get("attention_mask")
        return stack_levels(sizes), mask if mask is None or self.mask_marks_padding else ~mask


class OneFormer(Mask2Former):
    layer_class = "OneFormerPixelDecoderEncoderLayer"
    attention_class = "OneFormerPixelDecoderEncoderMultiscaleDeformableAttention"


class DeformableDetr(Mask2Former):
    layer_class = "DeformableDetrEncoderLayer"
    attention_class = "DeformableDetrMultiscaleDeformableAttention"
    positions_argument, mask_marks_padding = "spatial_position_embeddings", False

    def view(self, layer: Any) -> EncoderView:
        is_usual = is_class(layer.mlp, self.library, "DeformableDetrMLP")
        require(is_usual, layer, "its MLP is not the usual")
        return super().view(layer)

    def pack(self, tokens: Tensor) -> Any:
        return tokens


class GroundingDino(Mask2Former):
    layer_class = "GroundingDinoDeformableLayer"
    attention_class = "GroundingDinoMultiscaleDeformableAttention"
    mask_marks_padding, is_interleaved = False, True

    def pack(self, tokens: Tensor) -> Any:
        return tokens, None  # no attention weights


class MmGroundingDino(GroundingDino):
    layer_class = "MMGroundingDinoDeformableLayer"
    attention_class = "MMGroundingDinoMultiscaleDeformableAttention"


class Checkout(EncoderHost):
    """The `MSDeformAttn` that Deformable DETR, Mask2Former, MaskDINO and their forks carry.

    It has no package name, so it is known by its parts and its signature.
    """

    LAYER_PARTS = "self_attn dropout1 norm1 linear1 dropout2 linear2 dropout3 norm2"
    LAYER_ARGUMENTS = "src pos reference_points spatial_shapes level_start_index padding_mask"
    ATTENTION_ARGUMENTS = (
        "query reference_points input_flatten input_spatial_shapes input_level_start_index "
        "input_padding_mask"
    )

    def is_layer(self, module: Any) -> bool:
        """Of any other layer, only the attention is replaced."""
        return (
            dict(module.named_children()).keys() == {*self.LAYER_PARTS.split()}
            and self.is_attention(module.self_attn)
            and argument_names(module) == self.LAYER_ARGUMENTS.split()
        )

    def is_attention(self, module: nn.Module) -> bool:
        return any(kind.__name__ == "MSDeformAttn" for kind in type(module).__mro__)

    def check_attention(self, attention: Any) -> Any:
        is_usual = type(attention).__bases__ == (nn.Module,)
        require(is_usual, attention, "its attention is not the usual")
        is_usual = argument_names(attention) == self.ATTENTION_ARGUMENTS.split()
        require(is_usual, attention, "its forward takes other arguments than the original's")
        return _with_usual_parts(attention)

    def view(self, layer: Any) -> EncoderView:
        return EncoderView(
            attention=self.check_attention(layer.self_attn),
            norm1=layer.norm1,
            mlp=_feed_forward(layer, layer.linear1, layer.activation, layer.linear2),
            norm2=layer.norm2,
            attention_dropout=layer.dropout1.p if layer.dropout1.training else 0.0,
            hidden_dropout=layer.dropout2.p if layer.dropout2.training else 0.0,
            output_dropout=layer.dropout3.p if layer.dropout3.training else 0.0,
        )

    def unpack(self, layer: Any, *args: Any, **kwargs: Any) -> EncoderCall:
        arguments = named_arguments(layer, args, kwargs)
        tokens, positions, references = (arguments[n] for n in ("src", "pos", "reference_points"))
        levels = stack_levels(arguments["spatial_shapes"].tolist())
        return _call(layer, tokens, positions, references, levels, arguments.get("padding_mask"))

    def attend(self, attention: Any, *args: Any, **kwargs: Any) -> Any:
        _honour_attention_hooks(self.check_attention(attention))
        defer_to_compiled_op(attention)
        arguments = named_arguments(attention, args, kwargs)
        queries, tokens = arguments["query"], arguments["input_flatten"]
        levels = stack_levels(arguments["input_spatial_shapes"].tolist())
        padding = arguments.get("input_padding_mask")
        bound = BoundAttention(attention, tokens, levels, length(queries.shape[1]), padding)
        return bound(queries, arguments["reference_points"])

    def trial_arguments(self, module: Any) -> tuple[Tensor, ...]:
        attention = getattr(module, "self_attn", module)
        weight, count = attention.value_proj.weight, attention.n_levels
        random = random_source(weight.device)
        sizes = torch.tensor([[3, 4]] * count, device=weight.device)
        starts = 12 * torch.arange(count, device=weight.device)
        tokens, positions = random(2, 2, 12 * count, weight.shape[1]).to(weight.dtype)
        references = random(2, 12 * count, count, 2).sigmoid().to(weight.dtype)
        padding = random(2, 12 * count) > 1
        if module is attention:
            return positions, references, tokens, sizes, starts, padding
        return tokens, positions, references, sizes, starts, padding


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return {**dict(zip(argument_names(module), args, strict=False)), **kwargs}


def honour_layer_hooks(layer: Any) -> None:
    """Refuse another library's layer if code that a user put inside it would not run."""
    attention = layer.self_attn
    honour_hooks(layer, attention)
    is_plain = not has_hooks(attention) and "forward" not in vars(attention)
    require(is_plain, layer, "a hook on its self_attn would not run")
    _honour_attention_hooks(attention)


def _honour_attention_hooks(attention: Any) -> None:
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


def _call(
    layer: nn.Module,
    tokens: Tensor,
    positions: Tensor | None,
    references: Tensor,
    levels: Levels,
    padding: Tensor | None,
) -> EncoderCall:
    """The library makes the references once a pass, for all layers, so they carry its cache."""
    require(references.shape[-1] == 2, layer, "its reference points are boxes")
    if not hasattr(references, _CACHE):
        setattr(references, _CACHE, PassCache())
    positions = tokens.new_zeros(()) if positions is None else positions
    cache = getattr(references, _CACHE)
    return EncoderCall(tokens, positions.expand_as(tokens), references, levels, cache, padding)


def _with_usual_parts(attention: Any, *ignored: str) -> Any:
    offsets, logits, values, output = (plain_linear(getattr(attention, n)) for n in PROJECTIONS)
    projections = offsets, logits, values, output
    skipped = ", ".join(unused_parts(attention, projections, ignored))
    require(not skipped, attention, f"our form of it would skip its {skipped}")
    points = attention.n_heads * attention.n_levels * attention.n_points
    is_usual = (
        all(projection.bias is not None for projection in projections)
        and (offsets.out_features, logits.out_features) == (2 * points, points)
        and values.in_features == values.out_features
    )
    require(is_usual, attention, "its projections do not have the usual sizes and biases")
    return attention


def _feed_forward(layer: nn.Module, fc1: nn.Module, function: Any, fc2: nn.Module) -> FeedForward:
    activation: Activation
    if function is F.relu or type(function) is nn.ReLU:
        activation = "relu"
    else:
        is_gelu = function is F.gelu or is_class(function, "transformers", "GELUActivation")
        name = getattr(function, "__name__", type(function).__name__)
        require(is_gelu, layer, f"its activation, {name}, is neither ReLU nor GELU")
        activation = "gelu"
    return FeedForward(plain_linear(fc1), plain_linear(fc2), activation)
