"""Running the blocks before the spans once per image, for all the candidates of a search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from token_adapter.hosts.discovery import find_backbone
from token_adapter.measure import timing
from token_adapter.study.choices import Choice


class _Kept(NamedTuple):
    output: Any
    seconds: float
    versions: list[int]


class SharedBlocks:
    """Holds one image's outputs of the leading blocks, for one precision and input size."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], _Kept] = {}
        self._calls = Counter[int]()  # a sliding window calls each block several times
        self.seconds_saved = 0.0  # in this pass

    def install(self, module: nn.Module, choice: Choice) -> None:
        """Change `module`, which has `choice` applied, to read and write what is kept here."""
        if not choice.reduces:  # its time is what the others are held against
            return
        backbone = find_backbone(module)
        firsts = {backbone.stack(span.stage)[span.l_b] for span in choice.spans}
        for place, block in enumerate(block for stage in backbone.stages for block in stage):
            if block in firsts:
                break
            block.forward = partial(self._forward, block.forward, choice, place)

    def new_image(self) -> None:
        self._kept.clear()

    def new_pass(self, choice: Choice) -> None:
        """What another precision or size left is dropped, and so is all of it after an edit."""
        if any(
            key[:2] != (choice.precision, choice.scale) or _versions(kept.output) != kept.versions
            for key, kept in self._kept.items()
        ):
            self._kept.clear()
        self._calls.clear()
        self.seconds_saved = 0.0

    def _forward(
        self, forward: Callable[..., Any], choice: Choice, place: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._calls[place] += 1
        key = choice.precision, choice.scale, place, self._calls[place]
        if key in self._kept:
            self.seconds_saved += self._kept[key].seconds
        else:
            start = timing.clock()
            output = forward(*args, **kwargs)
            self._kept[key] = _Kept(output, timing.clock() - start, _versions(output))
        return self._kept[key].output


def _versions(output: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
