"""Tensors that carry what a library's own loop over its blocks does not pass on.

A ViT's blocks are not told the size of the grid, and no block is told how far a span has got.
Both travel with the tokens, so that a pass keeps no state on a module or a thread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map_only

from token_adapter.errors import UnsupportedModelError
from token_adapter.ops.windows import Size

_METADATA = "shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "grad", "is_leaf"
_METADATA_FUNCTIONS = {
    *(getattr(Tensor, name).__get__ for name in _METADATA),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.get_device),
}


def _underlying(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


class _TensorWithGrid(Tensor):
    grid: Any  # its size, or None where the blocks are told it

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return plain(self).detach().clone()


class Embedded(_TensorWithGrid):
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
            may_be_tokens = type(result) is Tensor and width in result.shape[1:]
            may_be_tokens = may_be_tokens and function != Tensor._base.__get__  # type: ignore[union-attr]
            if may_be_tokens and result.numel() >= grid[0] * grid[1] * width:
                return cls.of(result, grid, width)
        return result


class Tap(_TensorWithGrid):
    """A block's output, whose values are worked out when something other than a block reads it.

    Python reads through `__torch_function__`, and C++ or TorchScript through `__torch_dispatch__`.
    What takes the memory itself, as DLPack does, has to ask for the strides, and comes there too.
    """

    handover: Any  # for the next block
    _restore: Callable[[], Tensor]
    _memory: Tensor  # the tap's own, untouched until it is read
    _restored: tuple[Tensor, int] | None = None  # the values, and their version
    _has_graph: bool

    @classmethod
    def of(
        cls,
        like: Tensor,
        restore: Callable[[], Tensor],
        grid: Size | None,
        handover: Any,
        result: Tensor | None = None,
    ) -> Tap:
        """`result` is the span's output, if that has been computed ahead for its gradient."""
        with torch.inference_mode(False):  # an inference tensor would not count its edits
            memory = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            tap = Tensor._make_subclass(cls, memory, dispatch_sizes_strides_policy="strides")  # type: ignore[call-arg]
        tap.grid, tap.handover, tap._restore, tap._memory = grid, handover, restore, memory
        tap._has_graph = torch.is_grad_enabled() and result is not None and result.requires_grad
        return _GradientLink.apply(result, lambda: tap) if tap._has_graph else tap

    def read(self) -> Tensor:
        if self.requires_grad and not self._has_graph and torch.is_grad_enabled():
            raise UnsupportedModelError(
                "features inside a span get no gradient under reentrant checkpointing: "
                "pass use_reentrant=False"
            )
        values = self._values()
        return Embedded.of(values, self.grid, values.shape[-1]) if self.grid else values

    def _values(self) -> Tensor:
        if self._restored is None:
            # Within the dispatcher, autograd's bookkeeping is off.
            counting = torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False)
            with counting, torch.inference_mode(False), torch.set_grad_enabled(self._has_graph):
                values = self._restore()
                values = values if self._has_graph else self._memory.copy_(values)
            self._restored = values, values._version
        return self._restored[0]

    def _in_memory(self) -> Tensor:
        if (values := self._values()) is not self._memory:
            self._memory.copy_(values.detach())
        return self._memory

    @property
    def is_edited(self) -> bool:
        return self._restored is not None and self._restored[0]._version != self._restored[1]

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tracer, and the backward pass of a checkpoint, have to see the tap itself.
        is_replay = function is torch.autograd.backward and _is_replaying()
        if function in _METADATA_FUNCTIONS or is_replay or torch.jit.is_tracing():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if function is Tensor.detach and _is_replaying():
            (tap,) = args  # a checkpoint is about to run the next block again
            return cls.of(tap, tap._restore, tap.grid, tap.handover)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._in_memory, (args, kwargs or {}))
        return function(*args, **kwargs)


class _GradientLink(torch.autograd.Function):
    """Puts what `make` returns into the graph where `source` was.

    A reentrant checkpoint hands the span's gradient from block to block that way, as it replays
    them. At any other time it would be the gradient of a tap that was read behind Python's back.
    """

    @staticmethod
    def forward(context: Any, source: Tensor, make: Callable[[], Tensor]) -> Tensor:
        context.is_replaying = _is_replaying()
        return make()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not context.is_replaying:
            raise UnsupportedModelError(
                "a feature inside a span gets no gradient from TorchScript or C++: "
                "pass `feature.clone()` to it"
            )
        return gradient, None


def carry_gradient(tap: Tensor, result: Tensor) -> Tensor:
    """Return the span's `result`. If a checkpoint has cut `tap` off, its gradient goes there."""
    is_cut_off = _is_replaying() and tap.requires_grad and tap.is_leaf
    return _GradientLink.apply(tap, result.detach) if is_cut_off else result


def _is_replaying() -> bool:
    return torch._C._current_graph_task_id() != -1


def plain(tensor: Tensor) -> Tensor:
    """Return the values, with nothing carried."""
    tensor = tensor.read() if isinstance(tensor, Tap) else tensor
    return _underlying(tensor) if isinstance(tensor, Embedded) else tensor


def grid_of(tensor: Tensor) -> Size | None:
    return tensor.grid if isinstance(tensor, _TensorWithGrid) else None
