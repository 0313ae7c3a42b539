"""Wall-clock time, with the device synchronised around every reading."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from token_adapter.ops.graphs import building_seconds

Key = TypeVar("Key")
Output = TypeVar("Output")

WARM_UP_IMAGES = 5


class Latency(NamedTuple):
    """Seconds per pass."""

    median: float
    fastest: float
    slowest: float


def clock() -> float:
    """Wait for each GPU in use, and read a clock that stands still while graphs are built."""
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):  # waiting for an unused one would start it
                torch.cuda.synchronize(device)
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter() - building_seconds()


def timed(run: Callable[[], Output]) -> tuple[Output, float]:
    """Return what `run` does, without gradients, and its seconds."""
    with torch.no_grad():
        start = clock()
        output = run()
        return output, clock() - start


def time_in_turns(
    passes: Mapping[Key, Callable[[], object]],
    repeats: int,
    warm_up: int = 1,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> dict[Key, Latency]:
    """Time the functions in turns, so that drift in the machine's speed hits them alike."""
    seconds: dict[Key, list[float]] = {key: [] for key in passes}
    for key in progress([*passes] * (warm_up + repeats)):
        seconds[key].append(timed(passes[key])[1])
    kept = {key: values[warm_up:] for key, values in seconds.items()}
    return {key: Latency(statistics.median(v), min(v), max(v)) for key, v in kept.items()}


class PartTimer:
    """While active, records each pass of a meta-architecture by part.

    `postprocessing` is all that is neither backbone nor head, so it includes normalising the input.
    """

    def __init__(self, model: Any) -> None:
        self._parts = {"backbone": model.backbone, "head": model.sem_seg_head, "total": model}
        self._current = dict.fromkeys(self._parts, 0.0)
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self.passes: list[dict[str, float]] = []

    def __enter__(self) -> PartTimer:
        for name, part in self._parts.items():
            self._hooks.append(part.register_forward_pre_hook(partial(self._start, name)))
            self._hooks.append(part.register_forward_hook(partial(self._stop, name)))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _start(self, name: str, *_: object) -> None:
        self._current[name] -= clock()

    def _stop(self, name: str, *_: object) -> None:
        self._current[name] += clock()
        if name == "total":
            done, self._current = self._current, dict.fromkeys(self._parts, 0.0)
            rest = done["total"] - done["backbone"] - done["head"]
            self.passes.append({**done, "postprocessing": rest})


def warm_up_passes(passes: int) -> int:
    """Return how many of an evaluation's passes are not timed: five or, of a short run, half."""
    return min(WARM_UP_IMAGES, passes // 2)


def mean_by_part(passes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average the passes. A resumed run may have none, and then the times are NaN."""
    parts = "backbone", "head", "postprocessing", "total"
    return {part: statistics.fmean([one[part] for one in passes] or [math.nan]) for part in parts}
