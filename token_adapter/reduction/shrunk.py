"""What a method and a backbone know of each other.

Shapes: a grid of N tokens is shrunk to M. Blocks also get the P prefix tokens, such as a class
token, which come first and are never reduced.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from token_adapter.ops.linear import Dense, linear
from token_adapter.ops.sizes import share_of
from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.span import Span


class Scorer(NamedTuple):
    kinds: Tensor  # (K, C)
    offsets: Tensor  # (K,)
    weights: Tensor  # (C + K,)

    def hidden(self, normalised: Tensor) -> Tensor:
        return linear(normalised, Dense(self.kinds, self.offsets), "relu")

    def score(self, normalised: Tensor) -> Tensor:
        """Map (B, n, C) to (B, n)."""
        width = int(normalised.shape[2])
        return normalised @ self.weights[:width] + self.hidden(normalised) @ self.weights[width:]


@dataclass(frozen=True, eq=False)
class Selection:
    """Maps of the layer-normalised tokens at one block, with an entry for it and each later one."""

    scorer: Scorer
    keys_values: Sequence[nn.Linear]  # to what that block would make of them, (2 C,)
    changes: Sequence[nn.Linear]  # to all that they would have gained after that block, (C,)


@dataclass(frozen=True, eq=False)
class Site:
    """Where a method is asked to shrink."""

    size: Size  # of the grid
    span: Span
    window: Size | None = None  # of the blocks' attention; None where all of it is global
    fitted: Mapping[int, Selection] | None = None  # from calibration, by the span's step

    @property
    def kept(self) -> int:
        """How many tokens the span's ratios leave."""
        (height, width), (rows, columns) = self.size, self.span.r
        return share_of(height * width, 1 - rows, 1 - columns)


class TokenMap(NamedTuple):
    groups: Tensor  # (h, w): tokens with the same number were merged
    kinds: Tensor  # (h, w): NORMAL (removed), UNIQUE or REPRESENTATIVE


class Block(Protocol):
    """The ways in which every kind of block runs. Each maps (B, P + M, C) to the same shape."""

    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        """Run on a grid. A smaller one has its own `window`, or the `cells` (B, M) it came from."""

    def on_groups(self, tokens: Tensor, size: Size, groups: Groups) -> Tensor:
        """Run on the means of groups, which attend as their tokens would."""

    def on_chosen(
        self, tokens: Tensor, size: Size, cells: Tensor, others: Sequence[Tensor]
    ) -> Tensor:
        """Run on M tokens that attend to all N, given the `others`' keys and values (B, n, 2 C).

        `cells` (B, N) says where the M lie, and then the others.
        """


@dataclass(eq=False)
class Shrunk(ABC):
    """The tokens of a span on their way through its blocks. A block's result is a new one."""

    tokens: Tensor  # (B, M, C)

    def before(self, step: int) -> Shrunk:
        """Return what enters the span's block number `step`, for a method that shrinks again."""
        return self

    @abstractmethod
    def run(self, block: Block, tokens: Tensor) -> Tensor:
        """Send the prefix and `self.tokens`, together in `tokens`, through `block`."""

    @abstractmethod
    def restore(self) -> Tensor:
        """Return all the tokens, (B, N, C)."""

    @abstractmethod
    def spread(self, values: Tensor) -> Tensor:
        """Map values of the M tokens (B, M, D) to the grid (B, N, D)."""

    @abstractmethod
    def token_map(self) -> TokenMap:
        """Say where each of the first image's tokens went."""

    def predicted(self) -> Tensor | None:
        """Mark the tokens (B, N) that `restore` predicts, since they went through no block."""
        return None

    def log_sizes(self) -> Tensor | None:
        """Return how many tokens each one stands for, (B, M), where attention should know."""
        return None
