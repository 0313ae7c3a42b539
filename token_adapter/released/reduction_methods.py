from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from token_adapter.hosts.spans import shrink
from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.merged import Merged
from token_adapter.reduction.shrunk import Site
from token_adapter.settings import Span


@dataclass(eq=False)
class Grouped:
    tokens: Tensor
    normalised: Tensor
    size: Size
    groups: Groups
    means: Tensor

    def restore(self, outputs: Tensor) -> Tensor:
        site = Site(self.size, Span())
        return Merged(
            outputs, site, self.groups, self.tokens, self.means, self.normalised
        ).restore()


def group_tokens(tokens: Tensor, size: Size, span: Span) -> Grouped:
    span = span if span.method == "lines" else span.updated({"method": "adaptive"})
    merged = shrink(tokens, Site(size, span)).shrunk
    assert isinstance(merged, Merged) and merged.normalised is not None
    return Grouped(tokens, merged.normalised, size, merged.groups, merged.means)
