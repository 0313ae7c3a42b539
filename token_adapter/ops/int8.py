"""Which linear layers multiply in int8, their calibration, and their quantised copies.

The weights stay as they are, so checkpoints, gradients and captured graphs use those.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from token_adapter.errors import InputError
from token_adapter.ops import backend
from token_adapter.ops.packing import fingerprint
from token_adapter.ops.quantised import QuantisedWeight, largest_weight

_MARK = "token_adapter_int8"  # an attribute, so that it survives copying and pickling


class _Mark(NamedTuple):
    enabled: bool = False
    ranges: Tensor | None = None  # (3, in): each input channel's lowest, highest and mean value
    observer: Callable[[Tensor], None] | None = None


class _Copy(NamedTuple):
    weight: QuantisedWeight
    fingerprint: Tensor  # of the weights and the ranges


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


def compact(model: nn.Module) -> None:
    """Halve the float weights of int8 layers. int8 gives the same results, but cannot be undone."""
    for layer in _linear_layers(model).values():
        if _mark(layer).enabled:
            layer.weight.data = layer.weight.data.bfloat16()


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
    if backend.is_recording():  # FLOPs and exports are those of the float32 model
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
    current, ranges = torch.cat([fingerprint(w) for w in weights]), _mark(layers[0]).ranges
    if ranges is not None:
        current = torch.cat([current, ranges.view(torch.int32).flatten()])
    copies = _copies.setdefault(weights[0], {})
    copy = copies.get(ranges is None)
    if copy is None or not torch.equal(copy.fingerprint, current):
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
