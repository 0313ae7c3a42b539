"""Seeing what a model's reduction does to one image."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.patching import SpanForward, span_starting_at
from token_adapter.reduction.methods import group_tokens
from token_adapter.reduction.paper import NORMAL, REPRESENTATIVE, UNIQUE, inject
from token_adapter.reduction.windowed import inject_windows, join_windows


class TokenMap(NamedTuple):
    groups: Tensor  # (h, w): tokens with the same number were merged
    kinds: Tensor  # (h, w): NORMAL (removed), UNIQUE or REPRESENTATIVE


def token_map(model: nn.Module, run: Callable[[], object]) -> TokenMap:
    """Call `run`, and return the first image's groups in the earliest span of `model`."""
    block = next(module for module in model.modules() if span_starting_at(module))
    calls: list[Any] = []
    hook = block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with hook, torch.no_grad():
        run()
    forward, (args, kwargs) = span_starting_at(block), calls[0]
    assert forward is not None
    return _describe(forward, *forward.read(*args, **kwargs))


def _describe(
    forward: SpanForward, tokens: Tensor, size: tuple[int, int], views: list[Any]
) -> TokenMap:
    span = forward.span
    tokens = tokens[:1].flatten(1, -2)[:, -size[0] * size[1] :]
    if span.method != "paper":
        groups = group_tokens(tokens, size, span).groups
        alone = groups.spread(groups.sizes)[..., 0] == 1
        kinds = torch.where(alone, UNIQUE, torch.where(groups.leads, REPRESENTATIVE, NORMAL))
        return TokenMap(groups.of_token.view(size), kinds.view(size))

    grid = tokens.unflatten(1, size)
    if forward.host.is_swin:
        injection = inject_windows(grid, views[0].window, span.r, span.rp).per_window
    else:
        injection = inject(grid, span.r, span.rp)
    windows, _, kept = injection.similarity.shape
    first = kept * torch.arange(windows, device=grid.device)[:, None]
    numbers = (injection.destination + first).view_as(injection.labels)
    both = join_windows(torch.stack([numbers, injection.labels], dim=3), size)[0]
    return TokenMap(*both.unbind(dim=2))
