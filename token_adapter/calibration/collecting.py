"""Learning, from unreduced passes, how a stack of blocks changes tokens and which ones matter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.calibration.file import ENCODER
from token_adapter.calibration.fitting import Regression, fit_scorer, in_8_bits
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.discovery import Backbone, Encoder
from token_adapter.ops.levels import finest_level
from token_adapter.reduction.focus import standardise

TOKENS_PER_PHOTO = 576
MOST_SAMPLES = 60_000  # tokens of each block stay in memory, for the scorer
PENALTY = 0.02
ATTENTION_WEIGHT = 2.0  # of what important tokens attend to, beside those tokens themselves


class _Activations(NamedTuple):
    tokens: Tensor  # (B, T, C), the grid last
    size: tuple[int, int]
    call: Any = None


class Collector(ABC):
    """Sees the tokens before each block and after the last."""

    selects_again = True

    def __init__(self, name: str, blocks: Sequence[nn.Module]) -> None:
        self.name, self.blocks = name, blocks
        self.activations: list[_Activations] = []
        self._fits = [(Regression(), Regression()) for _ in blocks]
        self._samples: list[list[tuple[Tensor, Tensor]]] = [[] for _ in blocks]
        self._random = torch.Generator().manual_seed(0)

    def watch(self, context: ExitStack) -> None:
        context.enter_context(
            self.blocks[0].register_forward_pre_hook(self._record, with_kwargs=True)
        )
        for block in self.blocks:
            context.enter_context(block.register_forward_hook(self._record, with_kwargs=True))

    def learn(self, importance: Tensor) -> None:
        """Take the maps (B, 1, h, w) of the pass that has just been seen."""
        states, self.activations = self.activations, []
        if len(states) != len(self.blocks) + 1 or len(states[0].tokens) != len(importance):
            raise InputError(
                "`importance` must run the model once, and return a map for each image"
            )
        pooled = F.adaptive_avg_pool2d(importance.to(states[0].tokens.device), states[0].size)
        importance = pooled.flatten(1)  # (B, N)
        count = importance.shape[1]
        cells = torch.randperm(count, generator=self._random)[:TOKENS_PER_PHOTO]
        # Counting from the end skips any prefix tokens.
        tokens = [state.tokens[:, cells - count].flatten(0, 1).float() for state in states]
        normalised = list(map(standardise, tokens))
        inputs = zip(self.blocks, states[:-1], strict=True)
        attention = torch.stack(
            [self._attention_paid(block, state, importance) for block, state in inputs]
        )
        for index, (to_next, change) in enumerate(self._fits):
            # A few tokens change a hundred times more than the rest, and would be all that fits.
            update = tokens[index + 1] - tokens[index]
            lengths = torch.linalg.vector_norm(update, dim=1, keepdim=True).clamp(min=1e-12)
            weights = (lengths.median() / lengths).clamp(max=1).square()
            change.add(normalised[index], update, weights)
            if self.selects_again and index + 1 < len(self.blocks):
                to_next.add(normalised[index], normalised[index + 1])
            samples, is_scored = self._samples[index], self.selects_again or index == 0
            if is_scored and sum(len(rows) for rows, _ in samples) < MOST_SAMPLES:
                target = importance + ATTENTION_WEIGHT * attention[index:].mean(dim=0)
                samples.append((normalised[index].half().cpu(), target[:, cells].flatten().cpu()))

    def solve(self) -> Iterator[tuple[str, Tensor]]:
        for index, (to_next, change) in enumerate(self._fits):
            name = f"{self.name}.{index}"
            yield from in_8_bits(f"{name}.change", change.solve(PENALTY)).items()
            if self.selects_again and index + 1 < len(self.blocks):
                yield from in_8_bits(f"{name}.next", to_next.solve(PENALTY)).items()
            if samples := self._samples[index]:
                scorer = fit_scorer(*map(torch.cat, zip(*samples, strict=True)))
                parts = scorer._replace(kinds=scorer.kinds.half())._asdict()
                yield from ((f"{name}.{part}", values) for part, values in parts.items())

    def _record(self, block: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        output = output[0] if isinstance(output, tuple) else output
        tokens = args[0] if output is None else output
        self.activations.append(self._read(block, tokens, args, kwargs))

    @abstractmethod
    def _read(self, block: nn.Module, tokens: Tensor, args: Any, kwargs: Any) -> _Activations: ...

    def _attention_paid(self, block: nn.Module, state: _Activations, importance: Tensor) -> Tensor:
        return torch.zeros_like(importance)


class BlockCollector(Collector):
    def __init__(self, name: str, blocks: Sequence[nn.Module], backbone: Backbone) -> None:
        super().__init__(name, blocks)
        self.host, self.embedding = backbone.host, backbone.patch_embedding

    def watch(self, context: ExitStack) -> None:
        super().watch(context)
        if not self.host.is_told_grid:
            if self.embedding is None:
                raise UnsupportedModelError(
                    "pass the whole ViT: its patch embedding gives the grid"
                )
            context.enter_context(self.embedding.register_forward_hook(self._note_size))

    def _note_size(self, _: nn.Module, args: Any, grid: Tensor) -> None:
        self._size = int(grid.shape[2]), int(grid.shape[3])

    def _read(self, block: nn.Module, tokens: Tensor, args: Any, kwargs: Any) -> _Activations:
        call = self.host.unpack(block, *args, **kwargs)
        return _Activations(self.host.flatten(tokens), call.size or self._size, call)

    def _attention_paid(self, block: nn.Module, state: _Activations, importance: Tensor) -> Tensor:
        return self.host.view(block, state.call).attention_paid(state.tokens, importance)


class EncoderCollector(Collector):
    selects_again = False

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(ENCODER, encoder.layers)
        self.host = encoder.host

    def _read(self, block: nn.Module, tokens: Tensor, args: Any, kwargs: Any) -> _Activations:
        levels = self.host.unpack(block, *args, **kwargs).levels
        grid = finest_level(levels).grid(tokens)  # the next layer may overwrite it
        return _Activations(grid.flatten(1, 2).clone(), (int(grid.shape[1]), int(grid.shape[2])))
