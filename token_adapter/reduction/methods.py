"""From a span's settings to its groups, for the methods that carry group means."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.reduction.adaptive import group_adaptive
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.lines import group_lines
from token_adapter.reduction.neighbours import Size, normalise
from token_adapter.reduction.sharing import share_change
from token_adapter.settings import Span


@dataclass(eq=False)
class Grouped:
    tokens: Tensor  # (B, N, C), as they entered
    normalised: Tensor  # (B, N, C)
    size: Size
    groups: Groups
    means: Tensor  # (B, M, C): what the span's blocks work on

    def restore(self, outputs: Tensor) -> Tensor:
        """Map the blocks' `outputs` (B, M, C) to (B, N, C)."""
        with reduction_work(), without_autocast(outputs):
            change = outputs - self.means
            return share_change(self.tokens, self.normalised, self.size, self.groups, change)


def group_tokens(tokens: Tensor, size: Size, span: Span) -> Grouped:
    """Group `tokens` (B, N, C), which lie on a grid of `size`."""
    with reduction_work(), without_autocast(tokens):
        normalised = normalise(tokens)
        if span.method == "lines":
            groups = group_lines(normalised.detach(), size, span.r)
        else:
            count = max(1, round(size[0] * size[1] * (1 - span.r[0]) * (1 - span.r[1])))
            groups = group_adaptive(normalised.detach(), size, count)
        return Grouped(tokens, normalised, size, groups, groups.mean(tokens).to(tokens.dtype))
