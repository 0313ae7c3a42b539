"""Copies of a model that can each take a setting of their own, at no cost in weights."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def twin(model: Model, shared: Iterable[object] = ()) -> Model:
    """Copy the modules, but share the tensors, and with them their packed copies.

    Nothing then has to be switched between passes, so nothing is prepared or compiled twice.
    """
    kept = (*model.parameters(), *model.buffers(), *shared)
    return copy.deepcopy(model, {id(one): one for one in kept})


def castable_twin(model: Model) -> Model:
    """Like `twin`, but its precision can be set without changing the original's."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    memo |= {id(one): nn.Parameter(one.data, one.requires_grad) for one in model.parameters()}
    return copy.deepcopy(model, memo)


def meta_copy(model: Model) -> Model:
    """Copy the modules onto the meta device, where tensors have shapes and no values."""
    shapes: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    shapes |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shapes)
