"""Copies of a model that can each take a setting of their own, at no cost in weights."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def sharing_copy(model: Model) -> Model:
    """Copy the modules, and share their parameters and buffers."""
    tensors = *model.parameters(), *model.buffers()
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def meta_copy(model: Model) -> Model:
    """Copy the modules onto the meta device, where tensors have shapes and no values."""
    shapes: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    shapes |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, shapes)
