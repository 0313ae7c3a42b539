"""Telling the usual MLP, which we fuse, from any other, which runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from token_adapter.blocks.hooks import is_hooked
from token_adapter.blocks.view import FeedForward

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
}


def is_class(module: object, library: str, *names: str) -> bool:
    kind = type(module)
    return kind.__module__.partition(".")[0] == library and kind.__name__ in names


def feed_forward(mlp: nn.Module, home: str = "") -> Callable[[Tensor], Tensor]:
    """Return our fused form of the usual MLP. Any other is run as it is, a subclass too.

    A class called Mlp is also trusted in `home`, the module that defines its block.
    """
    kind = type(mlp)
    is_beside = (kind.__module__, kind.__name__, kind.__bases__) == (home, "Mlp", (nn.Module,))
    parts = [part for part in mlp.children() if not isinstance(part, nn.Dropout | nn.Identity)]
    parts = [part for part in parts if not isinstance(part, nn.ModuleList) or len(part)]
    layers = [part for part in parts if type(part) is nn.Linear]
    if not (is_beside or is_library_class(mlp)) or (len(parts), len(layers)) != (3, 2):
        return mlp
    activation = _activation(next(part for part in parts if type(part) is not nn.Linear))
    # A gated MLP can have the same three parts, but not these widths.
    if not activation or layers[0].out_features != layers[1].in_features or is_hooked(mlp):
        return mlp
    return FeedForward(layers[0], layers[1], activation)


def is_library_class(mlp: nn.Module) -> bool:
    library = type(mlp).__module__.partition(".")[0]
    return library in ("timm", "torchvision", "transformers", "token_adapter")


def _activation(module: nn.Module) -> Any:
    if type(module) is nn.GELU:
        return "gelu" if module.approximate == "none" else "gelu_tanh"
    name = type(module).__name__
    return _ACTIVATIONS.get(name) if is_class(module, "transformers", name) else None
