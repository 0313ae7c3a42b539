"""Arithmetic on sizes that also works while an ONNX file for inputs of any size is traced.

There a size is a tensor of one number, so that the file computes it. Python's `int`, `round`, `min`
and `if` would fix the value that it had in the trace. At any other time a size is an int.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_free = [False]


@contextmanager
def free_sizes(free: bool = True) -> Iterator[None]:
    """Let the tracer follow the sizes, or within that fix them again."""
    _free.append(free)
    try:
        yield
    finally:
        _free.pop()


def are_free() -> bool:
    return _free[-1] and torch.jit.is_tracing()


def length(side: Any) -> int:
    """Take one side of a tensor's shape."""
    return side if are_free() else int(side)


def share_of(count: Any, *shares: Any, least: int = 1) -> Any:
    """Multiply, and round half to even."""
    if isinstance(count, Tensor):
        return math.prod(shares, start=count.double()).round().long().clamp(min=least)
    return max(least, round(math.prod(shares, start=count)))


def at_most(size: Any, limit: Any) -> Any:
    return size.clamp(max=limit) if isinstance(size, Tensor) else min(size, limit)
