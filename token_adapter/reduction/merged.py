"""Tokens that go through a span as the means of their groups."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.neighbours import normalise
from token_adapter.reduction.paper import NORMAL, REPRESENTATIVE, UNIQUE
from token_adapter.reduction.sharing import share_change
from token_adapter.reduction.shrunk import Block, Shrunk, Site, TokenMap


@dataclass(eq=False)
class Merged(Shrunk):
    site: Site
    groups: Groups
    entered: Tensor  # (B, N, C)
    means: Tensor  # (B, M, C), of `entered`
    normalised: Tensor | None  # (B, N, C), if the grouping has made them already

    def run(self, block: Block, tokens: Tensor) -> Tensor:
        return block.on_groups(tokens, self.site.size, self.groups)

    def restore(self) -> Tensor:
        with reduction_work(), without_autocast(self.tokens):
            change = self.tokens - self.means
            if self.site.span.restore == "plain":
                return self.entered + self.groups.spread(change).to(self.entered.dtype)
            normalised = normalise(self.entered) if self.normalised is None else self.normalised
            return share_change(self.entered, normalised, self.site.size, self.groups, change)

    def spread(self, values: Tensor) -> Tensor:
        return self.groups.spread(values)

    def log_sizes(self) -> Tensor:
        return self.groups.sizes[..., 0].log()

    def token_map(self) -> TokenMap:
        groups, size = self.groups, self.site.size
        alone = groups.spread(groups.sizes)[..., 0] == 1
        kinds = torch.where(alone, UNIQUE, torch.where(groups.leads, REPRESENTATIVE, NORMAL))
        return TokenMap(groups.of_token[0].view(size), kinds[0].view(size))


def merge(tokens: Tensor, site: Site, groups: Groups, normalised: Tensor | None = None) -> Merged:
    """Shrink `tokens` (B, N, C) to the means of `groups`."""
    means = groups.mean(tokens).to(tokens.dtype)
    return Merged(means, site, groups, tokens, means, normalised)
