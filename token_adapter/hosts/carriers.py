"""Tensors that carry what a library's own loop over its blocks does not pass on.

A ViT's blocks are not told the size of the grid, and no block is told how far a span has got.
Both travel with the tokens, so that a pass keeps no state on a module or a thread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from token_adapter.errors import UnsupportedModelError
from token_adapter.ops.windows import Size

_ASKS_FOR_NO_VALUES = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "grad")
    ),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.get_device),
}


def underlying(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


class _Carrier(Tensor):
    grid: Size

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return plain(self).detach().clone()


class Embedded(_Carrier):
    """What a patch embedding made, and whatever else is made of it that could be the tokens."""

    width: int

    @classmethod
    def of(cls, tensor: Tensor, grid: Size, width: int) -> Embedded:
        embedded = tensor.as_subclass(cls)
        embedded.grid, embedded.width = grid, width
        return embedded

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tap, Tap.read, (args, kwargs or {}))
        source = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            grid, width = source.grid, source.width
            is_like = type(result) is Tensor and width in result.shape[1:]
            if is_like and result.numel() >= grid[0] * grid[1] * width:
                return cls.of(result, grid, width)
        return result


class Tap(_Carrier):
    """A block's output, whose values are worked out when something other than a block reads it.

    The tensor underneath only lends its shape and, under checkpointing, its place in the graph.
    """

    cargo: Any  # for the next block
    _make: Callable[[], Tensor]
    _made: tuple[Tensor, int] | None
    _has_graph: bool

    @classmethod
    def of(cls, stand_in: Tensor, make: Callable[[], Tensor], grid: Size, cargo: Any) -> Tap:
        tap = stand_in.as_subclass(cls)
        tap.grid, tap.cargo, tap._make, tap._made = grid, cargo, make, None
        tap._has_graph = torch.is_grad_enabled()
        return tap

    def read(self) -> Tensor:
        if self._made is None:
            if self.requires_grad and not self._has_graph and torch.is_grad_enabled():
                raise UnsupportedModelError(
                    "features inside a span get no gradient under reentrant checkpointing: "
                    "pass use_reentrant=False"
                )
            # An inference tensor would not count its edits.
            with torch.inference_mode(False), torch.set_grad_enabled(self._has_graph):
                values = self._make()
                values = values.clone() if values.is_inference() else values
            self._made = values, values._version
        return self._made[0]

    @property
    def is_edited(self) -> bool:
        return self._made is not None and self._made[0]._version != self._made[1]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ASKS_FOR_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if function is Tensor.detach and torch._C._current_graph_task_id() != -1:
            (tap,) = args  # a checkpoint is about to run the next block again
            return cls.of(underlying(tap).detach(), tap.read, tap.grid, tap.cargo)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return function(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    """Return the values, with nothing carried."""
    tensor = tensor.read() if isinstance(tensor, Tap) else tensor
    return underlying(tensor) if isinstance(tensor, Embedded) else tensor


def grid_of(tensor: Tensor) -> Size | None:
    return tensor.grid if isinstance(tensor, _Carrier) else None
