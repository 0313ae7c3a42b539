"""Layers in int8: which they are, their quantised copies, and their form in an ONNX file.

The float weights stay as they are, for checkpoints, gradients and captured graphs.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.errors import InputError
from token_adapter.ops import backend
from token_adapter.ops.quantised import (
    GROUP,
    LEAST_STEP,
    QuantisedWeight,
    hadamard,
    rotate,
    round_weight,
)
from token_adapter.ops.versions import cached_copy, copies

_MARK = "token_adapter_int8"  # an attribute, so that it survives copying and pickling


def require_support(device: torch.device | str = "cpu") -> None:
    """Raise unless int8 can run on `device`."""
    if torch.device(device).type != "cpu":
        raise InputError(f"int8 runs on a CPU only, not on {device}: use fp16 or bf16 there")
    if not backend.onednn_types():
        raise InputError("int8 needs an x86 processor with AVX2, and a PyTorch with oneDNN")


def enable(layer: nn.Module, enabled: bool) -> None:
    if enabled:
        vars(layer)[_MARK] = True
    elif vars(layer).pop(_MARK, False):
        copies.pop(layer.weight, None)


def is_marked(layer: Any) -> bool:
    """Whether a module, or each module that a `Dense` or `Joined` is made of, is set to int8."""
    return all(isinstance(part, nn.Module) and _MARK in part.__dict__ for part in _parts(layer))


def is_compact(layer: Any) -> bool:
    """Whether `compact` has halved the float weight of this int8 layer."""
    return is_marked(layer) and layer.weight.dtype == torch.bfloat16


def is_enabled(model: nn.Module) -> bool:
    """Whether any layer of `model` is set to int8."""
    return any(map(is_marked, model.modules()))


def quantised(layer: Any, after_relu: bool = False) -> QuantisedWeight | None:
    """Return the int8 weight of a linear layer, or None if it runs in float."""
    parts = _parts(layer)
    if not (is_marked(layer) and _may_run(parts[0])):
        return None
    return cached_copy(
        [part.weight for part in parts],
        ("int8", after_relu),
        lambda: QuantisedWeight(_in_bfloat16_steps(layer.weight), after_relu),
    )


def _parts(layer: Any) -> Sequence[Any]:
    """Return the modules whose weights make up `layer`."""
    return [layer] if isinstance(layer, nn.Module) else layer.parts or [layer]


def _may_run(layer: nn.Linear) -> bool:
    if torch.compiler.is_dynamo_compiling():
        raise InputError("int8 cannot be compiled: use fp32 or bf16 with torch.compile")
    if backend.is_recording() or layer.weight.is_meta:  # FLOPs are those of the float32 model
        return False
    if torch.is_grad_enabled():
        backend.note("int8 layers", "float32, since gradients are on", logging.WARNING)
        return False
    require_support(layer.weight.device)
    dtype = layer.weight.dtype if layer.bias is None else layer.bias.dtype
    if dtype != torch.float32 and not (layer.bias is None and is_compact(layer)):
        raise InputError(f"int8 needs float32 weights, but the model was cast to {dtype}")
    backend.note("linear layers", "oneDNN int8")
    return True


def _in_bfloat16_steps(weight: Tensor) -> Tensor:
    """This rounding is far below int8's, and makes `compact` change no result."""
    return weight.detach().bfloat16().float()


def exported(x: Tensor, layer: Any) -> Tensor:
    """Multiply (..., in) by `layer` in ONNX's integer operations, while a file is traced."""
    with backend.untraced():
        integers, steps = round_weight(rotate(_in_bfloat16_steps(layer.weight)))
        integers, rotation = integers.t().contiguous(), hadamard()
        missing = len(integers) - layer.weight.shape[1]
        bias = None if layer.bias is None else layer.bias.detach().clone()
    if missing:
        x = F.pad(x, (0, missing))
    x = (x.reshape(-1, GROUP) @ rotation).view_as(x)
    # ONNX finds one scale for all the tokens, so they are first made equally large.
    sizes = x.abs().amax(dim=-1, keepdim=True) + LEAST_STEP
    y = _IntegerProduct.apply(x / sizes, integers, steps) * sizes
    return y if bias is None else y + bias


class _IntegerProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, integers: Tensor, steps: Tensor) -> Tensor:
        return x @ (integers * steps)

    @staticmethod
    def symbolic(graph: Any, x: Any, integers: Any, steps: Any) -> Any:
        rounded, step, zero = graph.op("DynamicQuantizeLinear", x, outputs=3)
        sums = graph.op("Cast", graph.op("MatMulInteger", rounded, integers, zero), to_i=1)
        return graph.op("Mul", sums, graph.op("Mul", step, steps))
