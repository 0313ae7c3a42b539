from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from token_adapter.hosts.spans import Reduced, run_views
from token_adapter.hosts.vit import VitView
from token_adapter.ops.windows import Size
from token_adapter.settings import Span


def run_span(tokens: Tensor, size: Size, blocks: Sequence[VitView], span: Span) -> Tensor:
    return run_views(tokens, size, blocks, span).restore()


def run_reduced(tokens: Tensor, size: Size, blocks: Sequence[VitView], span: Span) -> Reduced:
    return run_views(tokens, size, blocks, span).unrestored()
