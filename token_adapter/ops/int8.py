"""Layers in int8: which they are, their calibration, and their quantised copies.

The float weights stay as they are, for checkpoints, gradients and captured graphs.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from token_adapter.errors import InputError
from token_adapter.ops import backend
from token_adapter.ops.packing import checksum
from token_adapter.ops.quantised import (
    LEAST_STEP,
    ByteMlp,
    QuantisedConvolution,
    QuantisedWeight,
    largest_weight,
    quantise,
)

_MARK = "token_adapter_int8"  # an attribute, so that it survives copying and pickling


class _Mark(NamedTuple):
    enabled: bool = False
    ranges: Tensor | None = None  # (3, in): each input channel's lowest, highest and mean value
    observer: Callable[[Tensor], None] | None = None
    ranges_key: int | None = None  # their CRC


class _Copy(NamedTuple):
    weight: Any
    checksum: Tensor  # of the weights


MOST_COPIES = 8  # of one weight, for the calibrations of a comparison
_UNMARKED = _Mark()
# By weight, and then by kind and calibration: models that share weights share their copies.
_copies = WeakIdKeyDictionary()


def require_support(device: torch.device | str = "cpu") -> None:
    """Raise unless int8 can run on `device`."""
    if torch.device(device).type != "cpu":
        raise InputError(f"int8 runs on a CPU only, not on {device}: use fp16 or bf16 there")
    if not backend._x86_support():
        raise InputError("int8 needs an x86 processor with AVX2, and a PyTorch with oneDNN")


def enable(layer: nn.Module, enabled: bool) -> None:
    if _mark(layer).enabled and not enabled:
        _copies.pop(layer.weight, None)
    _update(layer, enabled=enabled)


def is_marked(layer: Any) -> bool:
    """Whether anything here concerns `layer`. Most layers need no more than this quick look."""
    first = parts_of(layer)[0]
    return isinstance(first, nn.Module) and _MARK in first.__dict__


def is_compact(layer: Any) -> bool:
    return _mark(layer).enabled and layer.weight.dtype == torch.bfloat16


def is_enabled(model: nn.Module) -> bool:
    """Whether any layer of `model` is set to int8."""
    return any(_mark(layer).enabled for layer in model.modules())


@contextmanager
def observing(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield the ranges of the layers' inputs, by name. Passes inside fill it, and run in float."""
    ranges: dict[str, Tensor] = {}
    layers = _linear_layers(model)
    for name, layer in layers.items():
        _update(layer, observer=_Observer(name, ranges))
    try:
        yield ranges
    finally:
        for layer in layers.values():
            _update(layer, observer=None)


def use_ranges(model: nn.Module, ranges: Mapping[str, Tensor] | None) -> None:
    """Calibrate int8 with what `observing` found on the same model, or with None forget it."""
    layers, ranges = _linear_layers(model), ranges or {}
    for name, values in ranges.items():
        if name not in layers or values.shape != (3, layers[name].in_features):
            raise InputError(f"the calibration is of another model: its layer {name} does not fit")
        if not values.isfinite().all():
            raise InputError(f"the calibration's ranges for {name} are not finite")
    for name, layer in layers.items():
        own = ranges[name].cpu().float().contiguous() if name in ranges else None
        key = None if own is None else crc32(own.numpy().data)
        _update(layer, ranges=own, ranges_key=key)


def observe(layer: object, x: Tensor) -> None:
    """Show a layer's input (..., in) to `observing`, if that is under way."""
    observer = _mark(layer).observer
    if observer is not None and x.numel():
        observer(x)


def quantised(layer: Any) -> QuantisedWeight | None:
    """Return the int8 weight of a linear layer, or None if it runs in float."""
    if not _runs_in_int8(parts := parts_of(layer)):
        return None
    ranges = _mark(parts[0]).ranges
    return _copy_of(parts, lambda: QuantisedWeight(_rounded(layer), ranges))


def byte_mlp(first: Any, second: Any) -> ByteMlp | None:
    """Return two layers around a ReLU as one, if both run in int8 and are calibrated."""
    inputs, hidden = _mark(first).ranges, _mark(second).ranges
    if inputs is None or hidden is None or first.out_features <= first.in_features:
        return None
    if not _runs_in_int8([first, second]):
        return None
    return _copy_of(
        [first, second],
        lambda: ByteMlp(_rounded(first), _rounded(second), inputs, hidden),
    )


def quantised_convolution(layer: nn.Conv2d) -> QuantisedConvolution | None:
    if not _runs_in_int8([layer]):
        return None
    return _copy_of([layer], lambda: QuantisedConvolution(_rounded(layer)))


def parts_of(layer: Any) -> Sequence[Any]:
    """Return the modules whose weights make up `layer`."""
    return (None if isinstance(layer, nn.Module) else layer.parts) or [layer]


def _runs_in_int8(layers: Sequence[Any]) -> bool:
    if not all(_mark(layer).enabled and _mark(layer).observer is None for layer in layers):
        return False
    if torch.compiler.is_dynamo_compiling():
        raise InputError("int8 cannot be compiled: use fp32 or bf16 with torch.compile")
    weight, bias = layers[0].weight, layers[0].bias
    if backend.is_recording() or weight.is_meta:  # FLOPs are those of the float32 model
        return False
    if torch.is_grad_enabled():
        backend.note("int8 layers", "float32, since gradients are on", logging.WARNING)
        return False
    require_support(weight.device)
    cast = weight if bias is None else bias
    if cast.dtype != torch.float32 and not (bias is None and is_compact(layers[0])):
        raise InputError(f"int8 needs float32 weights, but the model was cast to {cast.dtype}")
    backend.note("linear layers", f"oneDNN int8, {largest_weight().bit_length() + 1}-bit weights")
    return True


def _copy_of(layers: Sequence[Any], make: Callable[[], Any]) -> Any:
    current = torch.cat([checksum(layer.weight) for layer in layers])
    copies, key = (
        _copies.setdefault(layers[0].weight, {}),
        tuple(_mark(one).ranges_key for one in layers),
    )
    copy = copies.get(key)
    if copy is None or not torch.equal(copy.checksum, current):
        if len(copies) >= MOST_COPIES:
            copies.clear()
        copy = copies[key] = _Copy(make(), current)
    return copy.weight


def _rounded(layer: Any) -> Tensor:
    """This rounding is far below int8's, and makes `compact` change no result."""
    return layer.weight.bfloat16().float()


class _Observer:
    def __init__(self, name: str, ranges: dict[str, Tensor]) -> None:
        self.name, self.ranges, self.count = name, ranges, 0

    def __call__(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, x.shape[-1]).float()
        seen = torch.stack([x.amin(dim=0), x.amax(dim=0), x.mean(dim=0)]).cpu()
        low, high, mean = self.ranges.get(self.name, seen)
        self.count += len(x)
        merged = (
            low.minimum(seen[0]),
            high.maximum(seen[1]),
            mean.lerp(seen[2], len(x) / self.count),
        )
        self.ranges[self.name] = torch.stack(merged)


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


def _mark(layer: object) -> _Mark:
    return layer.__dict__.get(_MARK, _UNMARKED) if isinstance(layer, nn.Module) else _UNMARKED


def _update(layer: nn.Module, **changes: Any) -> None:
    mark = _mark(layer)._replace(**changes)
    vars(layer).pop(_MARK, None)
    if mark.enabled or mark.ranges is not None or mark.observer is not None:
        vars(layer)[_MARK] = mark


def exported(x: Tensor, layer: Any) -> Tensor | None:
    """Like `quantised`, but multiply, in ONNX's integer operations."""
    if not all(_mark(part).enabled for part in parts_of(layer)):
        return None
    with backend.untraced():  # 7 bits, since the file may meet a processor without VNNI
        weight, ranges = layer.weight.detach().float().clone(), _mark(parts_of(layer)[0]).ranges
        whole, steps, gain, shift, centre_output = quantise(weight, ranges, 63)
        whole = whole.t().contiguous().to(torch.int8)
        bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        bias = bias + (0 if centre_output is None else centre_output)
    x = x if gain is None else x * gain
    x = x if shift is None else x + shift
    # ONNX finds one scale for all the tokens, so they are first made equally large.
    sizes = x.abs().amax(dim=-1, keepdim=True) + LEAST_STEP
    return _IntegerProduct.apply(x / sizes, whole, steps) * sizes + bias


class _IntegerProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, whole: Tensor, steps: Tensor) -> Tensor:
        return x @ (whole * steps)

    @staticmethod
    def symbolic(graph: Any, x: Any, whole: Any, steps: Any) -> Any:
        rounded, step, zero = graph.op("DynamicQuantizeLinear", x, outputs=3)
        sums = graph.op("Cast", graph.op("MatMulInteger", rounded, whole, zero), to_i=1)
        return graph.op("Mul", sums, graph.op("Mul", step, steps))
