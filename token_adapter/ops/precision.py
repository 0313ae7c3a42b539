"""Setting the precision of linear layers and convolutions, so that it can be taken back.

Norms and residual streams stay in float32. Only `patch/apply.py` sets a precision.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.ops import int8
from token_adapter.ops.versions import trust_versions

PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
}
_UNROUNDED = "token_adapter_unrounded"  # a cast layer's original parameters, on the CPU
_COMPACT = "token_adapter_compact"


def check_precision(parts: Iterable[nn.Module], dtype: torch.dtype) -> None:
    """Refuse what `set_precision` could not do."""
    for layer in _layers(parts) if dtype == torch.int8 else ():
        weight = vars(layer).get(_UNROUNDED, {}).get("weight", layer.weight)
        int8.require_support("cpu" if layer.weight.is_meta else layer.weight.device)
        if weight.dtype != torch.float32 and not int8.is_compact(layer):
            raise InputError(f"int8 needs a model in float32, not {weight.dtype}")


def set_precision(
    model: nn.Module, dtype: torch.dtype, parts: Sequence[nn.Module] | None = None
) -> None:
    """Give `dtype` to the layers of `parts`, or of all, and the others their original weights.

    With int8 the weights stay, and `linear` quantises a copy when it first needs one.
    """
    parts = [model] if parts is None else parts
    check_precision(parts, dtype)
    chosen = set(_layers(parts))
    for layer in _layers([model]):
        wanted = dtype if layer in chosen else torch.float32
        if _UNROUNDED in vars(layer) and layer.weight.dtype != wanted:
            _restore(layer)
        if wanted in (torch.bfloat16, torch.float16) and _UNROUNDED not in vars(layer):
            _cast(layer, wanted)
        int8.enable(layer, wanted == torch.int8)


@contextmanager
def unrounded(model: nn.Module) -> Iterator[None]:
    """Give `model` its original weights for a while, to load or to save them."""
    require_whole(model)
    cast = {layer: layer.weight.dtype for layer in _layers([model]) if _UNROUNDED in vars(layer)}
    for layer in cast:
        _restore(layer)
    try:
        yield
    finally:
        for layer, dtype in cast.items():
            _cast(layer, dtype)


def unrounded_tensors(model: nn.Module) -> list[Tensor]:
    originals = (vars(layer).get(_UNROUNDED, {}) for layer in model.modules())
    return [tensor for by_name in originals for tensor in by_name.values()]


def compact(model: nn.Module, blocks: Iterable[nn.Module] = ()) -> None:
    """Free what only saving and another precision would need. Results stay the same.

    It is for a command that owns its model, since it cannot be undone. In int8 the float weights
    of `blocks`, which multiply by nothing else, are halved.
    """
    trust_versions(model)
    if any(layer.weight.dtype == torch.float16 for layer in _layers([model])):
        return  # an input that overflows runs again on the unrounded weights
    halved = set(_layers(blocks))
    for layer in _layers([model]):
        if _UNROUNDED in vars(layer):
            vars(layer)[_UNROUNDED] = {}
        elif int8.is_enabled(layer) and layer in halved:
            layer.weight.data = layer.weight.data.bfloat16()
    vars(model)[_COMPACT] = True


def require_whole(model: nn.Module) -> None:
    if _COMPACT in vars(model):
        raise InputError("this model's weights were rounded to save memory: load it again")


def _layers(parts: Iterable[nn.Module]) -> list[nn.Linear | nn.Conv2d]:
    layers = (layer for part in parts for layer in part.modules())
    return [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]


def _cast(layer: nn.Module, dtype: torch.dtype) -> None:
    parameters = dict(layer.named_parameters(recurse=False))
    vars(layer)[_UNROUNDED] = {name: parameter.data.cpu() for name, parameter in parameters.items()}
    for parameter in parameters.values():
        parameter.data = parameter.data.to(dtype)


def _restore(layer: nn.Module) -> None:
    """A weight that was loaded or edited since the cast keeps its new values."""
    for name, original in vars(layer).pop(_UNROUNDED).items():
        parameter = getattr(layer, name)
        original = original.to(parameter.device)
        is_unchanged = torch.equal(original.to(parameter.dtype), parameter.data)
        parameter.data = original if is_unchanged else parameter.data.to(original.dtype)
