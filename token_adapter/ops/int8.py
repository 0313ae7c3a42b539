"""Linear layers in int8: which they are, their calibration, and their arithmetic.

Each row of a weight has a scale, and so has each token. No scale is fixed in advance, so nothing is
clipped, and a token's result does not depend on the others in its call. The float weights stay as
they are, for checkpoints, gradients and captured graphs.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from token_adapter.errors import InputError
from token_adapter.ops import backend
from token_adapter.ops.packing import checksum

_MARK = "token_adapter_int8"  # an attribute, so that it survives copying and pickling
# Added to a small float32, this leaves the nearest integer in the lowest bits: rounding and
# converting then take two fast passes.
_ROUNDER = 1.5 * 2**23
_LEAST_STEP = 1e-30
_MOST_GAIN = 64
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.long, device="cpu")


class _Mark(NamedTuple):
    enabled: bool = False
    ranges: Tensor | None = None  # (3, in): each input channel's lowest, highest and mean value
    observer: Callable[[Tensor], None] | None = None


class _Copy(NamedTuple):
    weight: QuantisedWeight
    checksum: Tensor  # of the weights and the ranges


_UNMARKED = _Mark()
# By weight, and then by whether it is calibrated: models that share weights share their copies.
_copies = WeakIdKeyDictionary()


def require_support(device: torch.device | str = "cpu") -> None:
    """Raise unless int8 can run on `device`."""
    if torch.device(device).type != "cpu":
        raise InputError(f"int8 runs on a CPU only, not on {device}: use fp16 or bf16 there")
    if not backend._x86_support():
        raise InputError("int8 needs an x86 processor with AVX2, and a PyTorch with oneDNN")


def enable(layer: nn.Linear, enabled: bool) -> None:
    if _mark(layer).enabled and not enabled:
        _copies.pop(layer.weight, None)
    _update(layer, enabled=enabled)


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
        _update(layer, ranges=own)


def observe(layer: object, x: Tensor) -> None:
    """Show a layer's input (..., in) to `observing`, if that is under way."""
    observer = _mark(layer).observer
    if observer is not None and x.numel():
        observer(x)


def quantised(layers: Sequence[Any]) -> QuantisedWeight | None:
    """Return the int8 weight of `layers`, which read one input, or None if they run in float."""
    if not all(_mark(layer).enabled and _mark(layer).observer is None for layer in layers):
        return None
    if torch.compiler.is_dynamo_compiling():
        raise InputError("int8 cannot be compiled: use fp32 or bf16 with torch.compile")
    if backend.is_recording() or layers[0].weight.is_meta:  # FLOPs are those of the float32 model
        return None
    if torch.is_grad_enabled():
        backend.note("int8 layers", "float32, since gradients are on", logging.WARNING)
        return None
    weights = [layer.weight for layer in layers]
    require_support(weights[0].device)
    cast = weights[0] if layers[0].bias is None else layers[0].bias
    if cast.dtype != torch.float32 and not (cast is weights[0] and is_compact(layers[0])):
        raise InputError(f"int8 needs float32 weights, but the model was cast to {cast.dtype}")
    backend.note("linear layers", f"oneDNN int8, {largest_weight().bit_length() + 1}-bit weights")
    current, ranges = torch.cat([checksum(w) for w in weights]), _mark(layers[0]).ranges
    if ranges is not None:
        current = torch.cat([current, ranges.view(torch.int32).flatten()])
    copies = _copies.setdefault(weights[0], {})
    copy = copies.get(ranges is None)
    if copy is None or not torch.equal(copy.checksum, current):
        # This rounding is far below int8's, and makes `compact` change no result.
        joined = torch.cat([weight.bfloat16() for weight in weights]).float()
        copy = copies[ranges is None] = _Copy(QuantisedWeight(joined, ranges), current)
    return copy.weight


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
    return layer.__dict__.get(_MARK, _UNMARKED) if isinstance(layer, nn.Linear) else _UNMARKED


def _update(layer: nn.Linear, **changes: Any) -> None:
    mark = _mark(layer)._replace(**changes)
    vars(layer).pop(_MARK, None)
    if mark.enabled or mark.ranges is not None or mark.observer is not None:
        vars(layer)[_MARK] = mark


class QuantisedWeight:
    """A float32 weight (out, in), which is used up, in oneDNN's layout.

    Input channels that stand out would set every token's scale, so they are shrunk at the weight's
    expense. `ranges` (3, in), each channel's lowest, highest and mean value, shows which they are.
    """

    def __init__(self, weight: Tensor, ranges: Tensor | None = None) -> None:
        balanced = _quantise(weight, ranges, largest_weight())
        whole, self.steps, self.gain, self.shift, self.centre_output = balanced
        self.packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.per_zero = -whole.sum(dim=1) * self.steps  # undoes a zero point of 1
        # A whole row, since addcmul is slow when two of its operands are single values.
        rounder = torch.full_like(weight[0], _ROUNDER)
        self.from_zero, self.around_middle = (rounder, None), (rounder + 128, 128 * self.per_zero)
        # A zero point per token gains up to a bit, and costs a pass over the output.
        self.is_symmetric = weight.shape[0] > weight.shape[1]

    def multiply(
        self, x: Tensor, bias: Tensor | None, overwrite: bool = False, signed: bool = True
    ) -> Tensor:
        """Map float32 (N, in) to (N, out).

        With `overwrite`, `x` serves as scratch space. Unless `signed`, none of it is negative.
        """
        if self.shift is not None:
            assert self.gain is not None and self.centre_output is not None
            x = torch.addcmul(self.shift, x, self.gain, out=x if overwrite else None)
            bias = self.centre_output if bias is None else bias + self.centre_output
            overwrite = signed = True
        elif self.gain is not None:
            x, overwrite = torch.mul(x, self.gain, out=x if overwrite else None), True
        high, scratch = x.amax(dim=1, keepdim=True), x if overwrite else None
        if signed and not self.is_symmetric:
            low = x.amin(dim=1, keepdim=True).clamp_(max=0)
            step = high.clamp_(min=0).sub_(low).div_(254).clamp_(min=_LEAST_STEP)
            zero = low.div_(step).neg_().ceil_()
            rounded = torch.mul(x, step.reciprocal(), out=scratch).add_(zero + _ROUNDER)
            y = _product(_low_bytes(rounded), self.packed, self.steps).addcmul_(zero, self.per_zero)
        else:
            if signed:
                high = torch.maximum(high, x.amin(dim=1, keepdim=True).neg_())
            step = high.div_(127 if signed else 255).clamp_(min=_LEAST_STEP)
            rounder, offset = self.around_middle if signed else self.from_zero
            rounded = torch.addcmul(rounder, x, step.reciprocal(), out=scratch)
            y = _product(_low_bytes(rounded), self.packed, self.steps, offset)
        return y.mul_(step) if bias is None else torch.addcmul(bias, y, step, out=y)


def _quantise(weight: Tensor, ranges: Tensor | None, most: int) -> tuple[Any, ...]:
    """Use up `weight`. Returns it in whole steps, each row's step, and how to balance the input.

    That is a gain, a shift to add after it, and what the shift takes from the output, or None.
    """
    gain, shift, centre_output = _balancing_gain(weight, ranges), None, None
    if gain is not None:
        if ranges is not None and not _reads_activations(weight):
            shift, centre_output = -ranges[2] * gain, torch.mv(weight, ranges[2])
        weight.div_(gain)
    steps = (torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)) / most).clamp(min=_LEAST_STEP)
    return weight.div_(steps[:, None]).round_(), steps, gain, shift, centre_output


def exported(x: Tensor, layers: Sequence[Any]) -> Tensor | None:
    """Like `quantised`, but multiply, in ONNX's integer operations."""
    if not all(_mark(layer).enabled for layer in layers):
        return None
    with backend.untraced():  # 7 bits, since the file may meet a processor without VNNI
        weight = torch.cat([layer.weight for layer in layers]).float()
        whole, steps, gain, shift, centre_output = _quantise(weight, _mark(layers[0]).ranges, 63)
        whole = whole.t().contiguous().to(torch.int8)
        biases = [torch.zeros(len(one.weight)) if one.bias is None else one.bias for one in layers]
        bias = torch.cat(biases) + (0 if centre_output is None else centre_output)
    x = x if gain is None else x * gain
    x = x if shift is None else x + shift
    # ONNX finds one scale for all the tokens, so they are first made equally large.
    sizes = x.abs().amax(dim=-1, keepdim=True) + _LEAST_STEP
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


def _low_bytes(rounded: Tensor) -> Tensor:
    return rounded.view(torch.int32).to(torch.uint8)


def _balancing_gain(weight: Tensor, ranges: Tensor | None) -> Tensor | None:
    """Return a factor (in,) for each input channel. The rules gave the least error on real ViTs."""
    columns = torch.linalg.vector_norm(weight, dim=0)
    columns = (columns / columns.median().clamp(min=_LEAST_STEP)).clamp(1 / _MOST_GAIN, _MOST_GAIN)
    if ranges is None:
        # After a norm, the largest channels tend to be those that the weight all but ignores.
        return columns.clamp(max=1) if weight.shape[0] > weight.shape[1] else None
    low, high, mean = ranges
    sizes = torch.maximum(high - mean, mean - low)
    # A channel that was quiet in calibration may not be later, so none counts as below the median.
    sizes = (sizes / sizes.median().clamp(min=1e-6)).clamp(1, _MOST_GAIN**2)
    return columns.sqrt() * sizes ** (-0.25 if _reads_activations(weight) else -0.5)


def _reads_activations(weight: Tensor) -> bool:
    """Whether this is an MLP's second layer, whose inputs are mostly zero and peak at random."""
    return weight.shape[0] < weight.shape[1]


@functools.cache
def largest_weight() -> int:
    """Return 127, or 63 on a processor without VNNI, which adds pairs of products in 16 bits."""
    side = 64
    tokens = torch.full((side, side), 255, dtype=torch.uint8)
    weight = torch.ops.onednn.qlinear_prepack(torch.full((side, side), 127, dtype=torch.int8), None)
    sums = _product(tokens, weight, torch.ones(side, dtype=torch.float32))
    return 127 if bool((sums == side * 255 * 127).all()) else 63


def _product(tokens: Tensor, packed: Tensor, steps: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        tokens, 1.0, 0, packed, steps, _NO_ZERO_POINT, bias, 1.0, 0, torch.float32, "none", [], ""
    )
