"""`paper` in a span: the tokens go on as a smaller grid."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from token_adapter.ops.backend import reduction_work
from token_adapter.reduction.neighbours import Size
from token_adapter.reduction.paper import Injection, eject, inject
from token_adapter.reduction.shrunk import Block, Shrunk, Site, TokenMap
from token_adapter.reduction.windowed import (
    WindowInjection,
    eject_windows,
    inject_windows,
    join_windows,
)


@dataclass(eq=False)
class Injected(Shrunk):
    site: Site
    size: Size  # of the smaller grid
    injection: Injection
    windows: WindowInjection | None  # None where the whole grid was reduced as one

    def run(self, block: Block, tokens: Tensor) -> Tensor:
        if self.windows is None:
            return block.on_grid(tokens, self.size, cells=self.injection.kept)
        return block.on_grid(tokens, self.size, self.windows.window)

    def restore(self) -> Tensor:
        return self.spread(self.tokens)

    def spread(self, values: Tensor) -> Tensor:
        grid, threshold = values.unflatten(1, self.size), self.site.span.eject_threshold
        with reduction_work():
            if self.windows is None:
                return eject(grid, self.injection, threshold).flatten(1, 2)
            return eject_windows(grid, self.windows, threshold).flatten(1, 2)

    def token_map(self) -> TokenMap:
        injection = self.injection
        windows, _, kept = injection.similarity.shape
        first = kept * torch.arange(windows, device=self.tokens.device)[:, None]
        numbers = (injection.destination + first).view_as(injection.labels)
        both = join_windows(torch.stack([numbers, injection.labels], dim=3), self.site.size)[0]
        return TokenMap(*both.unbind(dim=2))


def shrink_paper(tokens: Tensor, site: Site) -> Injected:
    grid, span, windows = tokens.unflatten(1, site.size), site.span, None
    if site.window is None:
        injection = inject(grid, span.r, span.rp)
        smaller = injection.tokens
    else:
        windows = inject_windows(grid, site.window, span.r, span.rp)
        injection, smaller = windows.per_window, windows.tokens
    size = int(smaller.shape[1]), int(smaller.shape[2])
    return Injected(smaller.flatten(1, 2), site, size, injection, windows)
