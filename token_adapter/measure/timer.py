"""Time: on a clock that waits for the device, or by marks in the device's own queue."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import sub
from typing import Any, NamedTuple, TypeVar

import torch

from token_adapter.ops.graphs import building_seconds, wait_for_devices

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
    wait_for_devices()
    if torch.backends.mps.is_available():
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


class Mark:
    """The moment at which `device` has done what this thread gave it so far. Nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))
        self._seconds = -building_seconds() if self._event else clock()

    def __sub__(self, earlier: Mark) -> float:
        if self._event:
            self._event.synchronize()
        on_device = earlier._event.elapsed_time(self._event) / 1000 if earlier._event else 0.0
        return max(0.0, on_device + self._seconds - earlier._seconds)


class PartTimer:
    """Marks the time of one `with` block, and of a meta-architecture's backbone and head in it."""

    def __init__(self, model: Any) -> None:
        self._device, self._parts = model.device, [model.backbone, model.sem_seg_head]
        self._marks: list[list[Mark]] = [[], []]  # of each part: start, end, start, ...

    def __enter__(self) -> PartTimer:
        self._hooks = [
            register(partial(self._mark, marks))
            for part, marks in zip(self._parts, self._marks, strict=True)
            for register in (part.register_forward_pre_hook, part.register_forward_hook)
        ]
        self._start = Mark(self._device)
        return self

    def __exit__(self, *_: object) -> None:
        self.end = Mark(self._device)
        for hook in self._hooks:
            hook.remove()

    def _mark(self, marks: list[Mark], *_: object) -> None:
        marks.append(Mark(self._device))

    def seconds(self) -> dict[str, float]:
        """`postprocessing` is all that is neither part, so it includes normalising the input."""
        backbone, head = (sum(map(sub, marks[1::2], marks[::2])) for marks in self._marks)
        rest = self.end - self._start - backbone - head
        return {"backbone": backbone, "head": head, "postprocessing": rest}


def warm_up_passes(passes: int) -> int:
    """Return how many of an evaluation's passes are not timed: five or, of a short run, half."""
    return min(WARM_UP_IMAGES, passes // 2)


def mean_by_part(passes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average the passes, or give NaN without any. `total` is the model's own time."""
    parts = "backbone", "head", "postprocessing", "scoring"
    means = {
        part: statistics.fmean([times[part] for times in passes] or [math.nan]) for part in parts
    }
    return means | {"total": sum(means[part] for part in parts[:3])}
