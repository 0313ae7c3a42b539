"""Copies of a model that can each take a setting of their own, at no cost in weights."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from token_adapter.ops.precision import unrounded_tensors
from token_adapter.patch.apply import Model


def twin(model: Model, castable: bool = False) -> Model:
    """Copy the modules, but share the tensors, and with them their packed copies.

    Nothing then has to be switched between passes, so nothing is prepared or compiled twice.
    Only a `castable` twin, which packs its own copies, may get another precision than the model's.
    """
    shared = (*model.parameters(), *model.buffers(), *unrounded_tensors(model))
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    if castable:
        for parameter in model.parameters():
            memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
            vars(memo[id(parameter)]).update(vars(parameter))
    return copy.deepcopy(model, memo)


def meta_copy(model: Model) -> Model:
    """Copy the modules onto the meta device, where tensors have shapes and no values."""
    shapes: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    shapes |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    shapes |= {id(tensor): tensor for tensor in unrounded_tensors(model)}
    return copy.deepcopy(model, shapes)
