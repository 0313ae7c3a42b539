"""Finding the parts of a block that its view would skip, such as a gate that a release added."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor, nn

from token_adapter.blocks.view import FeedForward, View

# Our blocks do the work of these themselves, or refuse them in training.
_STOOD_IN_FOR = re.compile(r"Identity|Dropout|Softmax|StochasticDepth|\w*DropPath")
_FROM_THE_WINDOW = "relative_position_index", "attn_mask"


def leftovers(block: nn.Module, view: View, ignored: Collection[str] = ()) -> list[str]:
    """Return the paths of the submodules, parameters and buffers that `view` does not use."""
    used = {id(part) for part in _named(view)}
    fused = view.mlp.fc1 if isinstance(view.mlp, FeedForward) else None

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, tensor in _own_tensors(module):
            if id(tensor) not in used and name not in (*_FROM_THE_WINDOW, *ignored):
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
                is_fused or _STOOD_IN_FOR.fullmatch(type(child).__name__)
            ):
                yield prefix + name

    return list(search(block, ""))


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _named(value: object) -> Iterator[nn.Module | Tensor]:
    """Yield the modules and tensors in a view, however they are grouped."""
    if isinstance(value, nn.Module | Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _named(getattr(value, field.name))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _named(item)
