"""Stopping on outputs that are not finite, which thresholds would turn into "nothing found"."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn


class FiniteWatch:
    """While active, notes the sums of what a model's backbone and head return."""

    def __init__(self, model: nn.Module) -> None:
        parts = (getattr(model, name, None) for name in ("backbone", "sem_seg_head"))
        self._parts = [part for part in parts if isinstance(part, nn.Module)]
        self._sums: list[Tensor] = []

    def __enter__(self) -> FiniteWatch:
        self._hooks = [part.register_forward_hook(self._note) for part in self._parts]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def check(self, output: Any = None) -> None:
        """Judge `output`, and the passes since the last check."""
        self._note(output)
        sums, self._sums = self._sums, []
        if not math.isfinite(sum(sums)):
            raise FloatingPointError

    @torch.compiler.disable
    def _note(self, *call: Any) -> None:
        # A sum is the quickest way to meet every value; it waits on the device until `check`.
        self._sums += [tensor.sum(dtype=torch.float32) for tensor in _floats(call[-1])]


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Instances):
        value = value.get_fields()
    if isinstance(value, Boxes):
        value = value.tensor
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(item)
    elif isinstance(value, Tensor) and value.is_floating_point():
        yield value.detach()
