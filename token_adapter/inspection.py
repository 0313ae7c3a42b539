"""Seeing what a model's reduction does to one image."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from token_adapter.errors import InputError
from token_adapter.hosts.spans import Progress
from token_adapter.patching import span_starting_at
from token_adapter.reduction.shrunk import TokenMap as TokenMap


def token_map(model: nn.Module, run: Callable[[], object]) -> TokenMap:
    """Call `run`, and return the first image's groups at the end of the earliest span."""
    first = next(filter(None, map(span_starting_at, model.modules())), None)
    if first is None:
        raise InputError("the model has no span to show")
    seen: list[Progress] = []
    ends = first, vars(first.blocks[-1])["forward"]
    try:
        for forward in ends:
            forward.observer = seen.append
        with torch.no_grad():
            run()
    finally:
        for forward in ends:
            forward.observer = None
    if not seen:
        raise InputError("the span did not run, or ran in a compiled graph")
    return seen[0].shrunk.token_map()
