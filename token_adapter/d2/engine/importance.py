"""The passes of a calibration, through the inference loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from token_adapter.d2.engine.loop import InferenceLoop, Input
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.errors import Failure, SkippedFiles
from token_adapter.metrics.features import Features


def importance_maps(
    model: Any,
    importance: Callable[[Input], Tensor],
    sources: Iterable[Any],
    load: Callable[[Any], Input],
    skipped: SkippedFiles,
) -> Iterator[Tensor]:
    """Each source has a run of its own, since its activations are read before the next pass."""

    def launch(_: Any, batch: list[Input]) -> list[Pending]:
        maps = {"importance": importance(batch[0])}
        return [Pending(maps, lambda maps: Result(features=Features([maps["importance"]])))]

    for source in sources:
        ((_, outcome),) = InferenceLoop(1).run(model, [source], load, launch)
        if isinstance(outcome, Failure):
            skipped.add(outcome)
        else:
            assert outcome.features is not None
            yield outcome.features.maps[0]
