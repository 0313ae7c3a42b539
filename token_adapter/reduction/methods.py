"""The one table of methods. Nothing else asks for a method's name."""

from __future__ import annotations

import re
from collections.abc import Callable

from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.reduction.adaptive import shrink_adaptive
from token_adapter.reduction.focus import shrink_focus
from token_adapter.reduction.lines import shrink_lines
from token_adapter.reduction.paper import shrink_paper
from token_adapter.reduction.shrunk import Shrunk, Site

Shrink = Callable[[Tensor, Site], Shrunk]  # takes the grid's tokens, (B, N, C)

METHODS: dict[str, Shrink] = {
    "paper": shrink_paper,
    "lines": shrink_lines,
    "adaptive": shrink_adaptive,
    "focus": shrink_focus,
}
_BUILT_IN = frozenset(METHODS)


def register_method(name: str, shrink: Shrink) -> None:
    """Make `name` a method in every config and command. Registering it again replaces it."""
    if not re.fullmatch(r"[a-z]\w*", name.lower()):
        raise InputError(f"a method's name is one word of letters, digits and _, got {name!r}")
    if name.lower() in _BUILT_IN:
        raise InputError(f"{name} is a built-in method: choose another name")
    METHODS[name.lower()] = shrink


def is_calibrated(name: str) -> bool:
    """Whether the method `name` needs a calibration. An unknown one is refused."""
    if name not in METHODS:
        raise InputError(f"METHOD must be one of {', '.join(METHODS)}, got {name!r}")
    return name == "focus"
