"""What a pass asks of a GPU, counted without one: its kernel launches and the bytes they move.

An operation counts as one launch, which reads its inputs once and writes its outputs once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from token_adapter.ops.backend import counting_for_gpu
from token_adapter.patch.copies import meta_copy

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_ONLY_WRITE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITE = {"copy_", "fill_", "zero_"}
# These touch only as much of their first argument as they give or take.
_PICK = {"index_select", "gather", "index", "embedding"}
_PLACE = {"index_copy_", "index_add_", "index_put_", "scatter_", "scatter_add_", "scatter_reduce_"}


class Traffic(NamedTuple):
    launches: int
    bytes_moved: int


def count_traffic(network: nn.Module, images: Tensor) -> Traffic:
    """Count one pass over `images`, with the implementations that a GPU would run."""
    network, images, counter = meta_copy(network), images.to("meta"), _Counter()
    with torch.no_grad(), counting_for_gpu():
        network(images)  # tables that depend on the size alone are built once
        with _FusedAttention(counter), counter:
            network(images)
    return Traffic(len(counter.moved), sum(counter.moved))


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: list[int] = []  # by launch

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, read, written = func.overloadpacket.__name__, _sizes((args, kwargs)), _sizes(result)
        if func.is_view or name in _FREE or not any(written):
            return result
        if name in _PICK:
            read[0] = min(read[0], written[0])
        elif name in _PLACE:
            read[0], written = 0, [read[-1]]
        elif name in _ONLY_WRITE | _OVERWRITE:
            read = read[1:]
        self.moved.append(sum(read) + sum(written))
        return result


class _FusedAttention(TorchFunctionMode):
    """The meta device spells attention out, where a GPU has one kernel."""

    def __init__(self, counter: _Counter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        before = len(self.counter.moved)
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self.counter.moved[before:] = [sum(_sizes((args, kwargs, result)))]
        return result


def _sizes(values: Any) -> list[int]:
    """List the bytes of each tensor on the device. What `expand` repeats counts once."""
    return [
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tree_leaves(values)
        if isinstance(tensor, Tensor) and tensor.is_meta
    ]
