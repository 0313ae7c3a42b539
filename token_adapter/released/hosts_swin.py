from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from token_adapter.hosts.spans import run_views
from token_adapter.hosts.swin import SwinView
from token_adapter.settings import Span


def run_span(grid: Tensor, blocks: Sequence[SwinView], span: Span) -> Tensor:
    size = int(grid.shape[1]), int(grid.shape[2])
    return run_views(grid.flatten(1, 2), size, blocks, span).restore().unflatten(1, size)
