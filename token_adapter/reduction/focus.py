"""`focus`: only the tokens that matter go on. The others are predicted from where they stopped."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.errors import InputError
from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.ops.linear import linear
from token_adapter.ops.rows import take_rows
from token_adapter.ops.sizes import length, share_of
from token_adapter.reduction.paper import NORMAL, UNIQUE
from token_adapter.reduction.shrunk import Block, Scorer, Selection, Shrunk, Site, TokenMap
from token_adapter.reduction.span import Span


class _Stopped(NamedTuple):
    step: int  # the first block that they skip
    selection: Selection
    tokens: Tensor  # (B, n, C)
    normalised: Tensor  # (B, n, C)


def selection_steps(span: Span) -> list[int]:
    """Return the blocks of the span before which it selects, evenly spaced."""
    count = min(span.selections, span.l_m)
    return [index * span.l_m // count for index in range(count)]


def standardise(tokens: Tensor) -> Tensor:
    """Return what all of calibration's maps read."""
    return F.layer_norm(tokens.float(), (int(tokens.shape[-1]),))


def ranked(normalised: Tensor, scorer: Scorer) -> Tensor:
    """Order tokens (B, n, C) by their predicted importance, highest first. Returns (B, n)."""
    scores = scorer.score(normalised.detach())
    return scores.topk(length(scores.shape[1]), dim=1).indices


@dataclass(eq=False)
class Focused(Shrunk):
    site: Site
    cells: Tensor  # (B, N): of the tokens that go on, and then of `stopped`
    stopped: tuple[_Stopped, ...] = ()  # the latest first
    step: int = 0

    def before(self, step: int) -> Focused:
        steps, fitted = selection_steps(self.site.span), self.site.fitted
        if step not in steps:
            return replace(self, step=step)
        assert fitted is not None
        # Each selection keeps the same share, and the last leaves what the ratios ask for.
        total, going = length(self.cells.shape[1]), length(self.tokens.shape[1])
        count = share_of(total, (self.site.kept / total) ** ((steps.index(step) + 1) / len(steps)))
        with reduction_work(), without_autocast(self.tokens):
            normalised = standardise(self.tokens)
            order = ranked(normalised, fitted[step].scorer)
            tokens, stopped = take_rows(self.tokens, order), self.stopped
            cells = torch.cat([self.cells.gather(1, order), self.cells[:, going:]], dim=1)
            if count < going:
                rest = take_rows(normalised, order[:, count:])
                stopped = (_Stopped(step, fitted[step], tokens[:, count:], rest), *stopped)
        return Focused(tokens[:, :count], self.site, cells, stopped, step)

    def run(self, block: Block, tokens: Tensor) -> Tensor:
        keys_values = [
            linear(group.normalised, group.selection.keys_values[self.step - group.step])
            for group in self.stopped
        ]
        return block.on_chosen(tokens, self.site.size, self.cells, keys_values)

    def restore(self) -> Tensor:
        parts = [self.tokens]
        with reduction_work():
            for group in self.stopped:
                change = linear(group.normalised, group.selection.changes[self.step - group.step])
                parts.append((group.tokens + change).to(self.tokens.dtype))
            return take_rows(torch.cat(parts, dim=1), self._rows())

    def spread(self, values: Tensor) -> Tensor:
        raise InputError("KEEP_REDUCED is not for focus: the tokens that stop are in no group")

    def predicted(self) -> Tensor:
        return self._rows() >= self.tokens.shape[1]

    def token_map(self) -> TokenMap:
        rows = self._rows()[0].view(self.site.size)
        return TokenMap(rows, torch.where(rows < self.tokens.shape[1], UNIQUE, NORMAL))

    def _rows(self) -> Tensor:
        """Invert `cells`."""
        rows = torch.arange(self.cells.shape[1], device=self.cells.device).expand_as(self.cells)
        return torch.zeros_like(rows).scatter(1, self.cells, rows)


def shrink_focus(tokens: Tensor, site: Site) -> Focused:
    cells = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
    return Focused(tokens, site, cells)
