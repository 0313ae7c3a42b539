"""Finding the parts of a block that its view would skip, such as a gate that a release added."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor, nn

from token_adapter.blocks.view import FeedForward

# Our blocks do the work of these themselves, or refuse them in training.
_REPLACED_CLASSES = re.compile(r"Identity|Dropout|Softmax|StochasticDepth|\w*DropPath")
_WINDOW_BUFFERS = "relative_position_index", "attn_mask"


def unused_parts(block: nn.Module, view: object, ignored: Collection[str] = ()) -> list[str]:
    """Return the paths of the submodules, parameters and buffers that `view` does not use."""
    used = {id(part) for part in _parts_of(view)}
    mlp = getattr(view, "mlp", None)
    fused = mlp.fc1 if isinstance(mlp, FeedForward) else None

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, tensor in _direct_tensors(module):
            if id(tensor) not in used and name not in (*_WINDOW_BUFFERS, *ignored):
                yield prefix + name
        # The only other part of a fused MLP is its activation.
        is_fused = any(child is fused for child in module.children())
        for name, child in module.named_children():
            is_empty = isinstance(child, nn.ModuleList) and not child
            if id(child) in used or name in ignored or is_empty:
                continue
            if any(id(part) in used for part in (*child.modules(), *child.parameters())):
                yield from search(child, f"{prefix}{name}.")
            elif child.state_dict() or not (
                is_fused or _REPLACED_CLASSES.fullmatch(type(child).__name__)
            ):
                yield prefix + name

    return list(search(block, ""))


def _direct_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _parts_of(value: object) -> Iterator[nn.Module | Tensor]:
    """Yield the modules and tensors in a view, however they are grouped."""
    if isinstance(value, nn.Module | Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _parts_of(getattr(value, field.name))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _parts_of(item)
