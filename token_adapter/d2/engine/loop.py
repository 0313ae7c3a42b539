"""The inference loop. Every command is a source of its inputs and a sink of its results."""

from __future__ import annotations

import gc
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from detectron2.config import CfgNode

from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.errors import Failure, InputError, OutOfMemory, attempt
from token_adapter.io.threads import prefetch
from token_adapter.ops.graphs import drop_graphs, without_graphs
from token_adapter.ops.transfer import HostCopy
from token_adapter.ops.versions import weights_version
from token_adapter.ops.windows import Size
from token_adapter.patch.apply import applied_to, apply_setting, setting_of
from token_adapter.patch.copies import twin

logger = logging.getLogger(__name__)

GPU_BATCH = 8
# An input waits for others of its size while fewer batches and pixels than these have been read.
MOST_WAITING_BATCHES, MOST_WAITING_PIXELS = 4, 2**26

Source = TypeVar("Source")
Input = dict[str, Any]  # Detectron2's, as `MetaArch` describes it
Launch = Callable[[Any, list[Input]], list[Pending]]  # queues a model's pass over a batch


Outcome = Result | Failure


@dataclass
class _Job:
    number: int
    source: Any
    item: Input  # emptied once it has run
    outcome: Outcome | None = None


class InferenceLoop:
    """Only inputs of one padded size share a batch, so each gets the result that it has alone.

    Threads may share a loop and its models. It remembers two things from run to run: the size of
    batch that the memory holds, and the fp32 copy of a model that has overflowed fp16.
    """

    def __init__(self, batch_size: int, loading_threads: int = 0) -> None:
        self.batch_size, self.loading_threads = batch_size, loading_threads
        self._most_batch_pixels = sys.maxsize
        self._fp32_copies = WeakKeyDictionary[Any, tuple[Any, Any, Any]]()

    def run(
        self, model: Any, sources: Iterable[Source], load: Callable[[Source], Input], launch: Launch
    ) -> Generator[tuple[Source, Outcome]]:
        """Yield each source with its result or its failure, once and in order.

        `load` makes a source's input. If it raises an InputError, that is the source's failure.
        """
        unanswered = deque[_Job]()
        depth = 4 * self.batch_size
        jobs = prefetch(
            partial(_load, model, load), enumerate(sources), self.loading_threads, depth
        )
        with closing(jobs):
            batches = self._batches(model, jobs, unanswered)
            for batch, outcomes in self._run_batches(model, batches, launch):
                for job, outcome in zip(batch, outcomes, strict=True):
                    job.item, job.outcome = {}, outcome
                while unanswered and (answer := unanswered[0].outcome) is not None:
                    yield unanswered.popleft().source, answer

    def results(self, model: Any, items: Iterable[Input], launch: Launch) -> list[Result]:
        """Run inputs that are at hand. The first failure is raised."""
        results = []
        for _, outcome in self.run(model, items, dict, launch):
            if isinstance(outcome, Failure):
                raise outcome.error
            results.append(outcome)
        return results

    def _batches(
        self, model: Any, jobs: Iterable[_Job], unanswered: deque[_Job]
    ) -> Iterator[list[_Job]]:
        """Group jobs by their padded size. An empty batch lets a failure be answered."""
        groups: dict[Size | None, list[_Job]] = {}  # the one that has waited longest comes first
        for job in jobs:
            unanswered.append(job)
            if job.outcome is not None:
                yield []
            else:
                size = _padded_size(model, job.item)
                groups.setdefault(size, []).append(job)
                if len(groups[size]) >= self._batch_limit(size):
                    yield groups.pop(size)
            while groups and self._must_run_oldest(list(groups.values()), job.number):
                yield groups.pop(next(iter(groups)))
        yield from groups.values()

    def _batch_limit(self, size: Size | None) -> int:
        return min(self.batch_size, self._most_batch_pixels // math.prod(size)) if size else 1

    def _must_run_oldest(self, groups: list[list[_Job]], latest: int) -> bool:
        pixels = sum(math.prod(MetaArch.output_size(job.item)) for jobs in groups for job in jobs)
        waited = latest + 1 - groups[0][0].number
        return waited >= MOST_WAITING_BATCHES * self.batch_size or pixels > MOST_WAITING_PIXELS

    def _run_batches(
        self, model: Any, batches: Iterable[list[_Job]], launch: Launch
    ) -> Iterator[tuple[list[_Job], list[Outcome]]]:
        """While a device runs one batch, a thread finishes the one before it."""
        if not getattr(model, "is_asynchronous", False):
            for batch in batches:
                outcomes = _launch(model, _inputs(batch), launch)()
                yield batch, self._recover(model, _inputs(batch), outcomes, launch)
            return
        in_flight = deque[tuple[list[_Job], Any]]()

        def oldest() -> tuple[list[_Job], list[Outcome]]:
            batch, future = in_flight.popleft()
            if any(isinstance(outcome, Failure) for outcome in future.result()):
                wait([later for _, later in in_flight])  # so that it is tried truly alone
            return batch, self._recover(model, _inputs(batch), future.result(), launch)

        with ThreadPoolExecutor(1) as finisher:
            for batch in batches:
                in_flight.append((batch, finisher.submit(_launch(model, _inputs(batch), launch))))
                if len(in_flight) > 1:
                    yield oldest()
            while in_flight:
                yield oldest()

    def _recover(
        self, model: Any, items: list[Input], outcomes: list[Outcome], launch: Launch
    ) -> list[Outcome]:
        """Run again what lacked memory, and then what overflowed."""
        if any(_failed_with(OutOfMemory, outcome) for outcome in outcomes):
            outcomes = self._run_in_less_memory(model, items, launch)
        return [
            self._run_in_fp32(model, item, launch)
            if _failed_with(FloatingPointError, outcome) and setting_of(model).precision == "fp16"
            else outcome
            for item, outcome in zip(items, outcomes, strict=True)
        ]

    def _run_in_less_memory(self, model: Any, items: list[Input], launch: Launch) -> list[Outcome]:
        """Free the caches and try again. Then halve the batch, down to single inputs."""
        drop_graphs()
        gc.collect()
        torch.cuda.empty_cache()
        with without_graphs():
            outcomes = _launch(model, items, launch)()
        if len(items) == 1 or not any(_failed_with(OutOfMemory, outcome) for outcome in outcomes):
            return outcomes
        half = -(-len(items) // 2)
        outcomes = self._run_in_less_memory(model, items[:half], launch)
        outcomes += self._run_in_less_memory(model, items[half:], launch)
        # If an input fails alone too, the batch's size was not the cause.
        if not any(_failed_with(OutOfMemory, outcome) for outcome in outcomes):
            logger.warning("the memory does not hold %d images at once: taking fewer", len(items))
            pixels = half * math.prod(_padded_size(model, items[0]) or ())
            self._most_batch_pixels = min(self._most_batch_pixels, pixels)
        return outcomes

    def _run_in_fp32(self, model: Any, item: Input, launch: Launch) -> Outcome:
        level = logging.INFO if model in self._fp32_copies else logging.WARNING
        logger.log(level, "%s overflows fp16, so it runs in fp32, as others will", _name(item))
        copy = attempt(_name(item), partial(self._fp32_copy, model), ())
        if isinstance(copy, Failure):
            return copy
        with without_graphs():
            (outcome,) = self._recover(copy, [item], _launch(copy, [item], launch)(), launch)
        return outcome._replace(overflowed=True) if isinstance(outcome, Result) else outcome

    def _fp32_copy(self, model: Any) -> Any:
        """The copy is made again after a change of the model's setting or weights."""
        applied, version = applied_to(model), weights_version(model.parameters())
        known = self._fp32_copies.get(model)
        if known is None or known[0] is not applied or known[1] != version:
            setting = replace(applied.setting, precision="fp32")
            copy = apply_setting(twin(model, True), setting, applied.calibration)
            known = self._fp32_copies[model] = applied, version, copy
        return known[2]


def batch_size(cfg: CfgNode) -> int:
    if cfg.TEST.IMS_PER_BATCH < 0:
        raise InputError(
            f"TEST.IMS_PER_BATCH must be 0 (automatic) or more, got {cfg.TEST.IMS_PER_BATCH}"
        )
    return cfg.TEST.IMS_PER_BATCH or (GPU_BATCH if cfg.MODEL.DEVICE.startswith("cuda") else 1)


def predictions(threshold: float | None = None) -> Launch:
    """Return the launch of a model's own `launch`, which says what `threshold` means."""
    return lambda model, batch: model.launch(batch, threshold)


def _load(model: Any, load: Callable[[Source], Input], numbered: tuple[int, Source]) -> _Job:
    number, source = numbered

    def loaded() -> Input:
        item = load(source)
        if model.device.type == "cuda" and item["image"].is_cpu:  # which spares the main thread
            item["image"] = item["image"].pin_memory()
        return item

    with _on_device_of(model):
        item = attempt(_name(source), loaded)
    return (
        _Job(number, source, {}, item) if isinstance(item, Failure) else _Job(number, source, item)
    )


@torch.no_grad()
def _launch(model: Any, items: list[Input], launch: Launch) -> Callable[[], list[Outcome]]:
    """Queue a pass and its one copy to the host. Returns the function that finishes it."""
    if not items:
        return list

    def queued() -> tuple[HostCopy, list[Callable[..., Result]]]:
        pendings = launch(model, items)
        copy = HostCopy([pending.tensors for pending in pendings], model.device)
        return copy, [pending.finish for pending in pendings]

    with _on_device_of(model):
        launched = attempt(_name(items[0]), queued, ())
    if isinstance(launched, Failure):
        return lambda: [launched] * len(items)
    copy, finishers = launched
    return lambda: [
        _finish(model, *parts) for parts in zip(items, copy.wait(), finishers, strict=True)
    ]


def _finish(
    model: Any, item: Input, tensors: dict[str, torch.Tensor], finish: Callable[..., Result]
) -> Outcome:
    if all(tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point()):
        with _on_device_of(model):
            return attempt(_name(item), partial(finish, tensors), ())
    precision = setting_of(model).precision
    hint = "the weights may be damaged" if precision == "fp32" else "try fp32"
    message = f"the model's outputs for {_name(item)} are not finite in {precision}: {hint}"
    return Failure(_name(item), FloatingPointError(message))


def _on_device_of(model: Any) -> Any:
    """A new thread's device is GPU 0, where any call would open a context. -1 selects none."""
    return torch.cuda.device(model.device if model.device.type == "cuda" else -1)


def _padded_size(model: Any, item: Input) -> Size | None:
    """Return the size that a batch must share, or None if `item` runs alone."""
    # Float sums change by 1e-7 with the batch, and int8's rounding makes that a visible change.
    runs_batches = getattr(model, "runs_batches", False) and setting_of(model).precision != "int8"
    return model.padded_size(item) if runs_batches else None


def _inputs(batch: Sequence[_Job]) -> list[Input]:
    return [job.item for job in batch]


def _name(source: Any) -> object:
    return source.get("file_name", "the photo") if isinstance(source, dict) else source


def _failed_with(kind: type[Exception], outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and isinstance(outcome.error, kind)
