"""An evaluation's pass, timed by part. Its hooks make it one for a model that no thread shares."""

from __future__ import annotations

from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from token_adapter.d2.engine.loop import Input
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.measure.timer import PartTimer


def timed_launch(model: Any, batch: list[Input]) -> list[Pending]:
    """Each result has its share of the batch's seconds. Finishing counts as post-processing."""
    with PartTimer(model) as timer:
        is_ours = isinstance(model, MetaArch)
        pendings = model.launch(batch, None) if is_ours else [_run_foreign(model, batch)]

    def finish(pending_finish: Any, tensors: dict[str, Tensor]) -> Result:
        seconds = {part: total / len(batch) for part, total in timer.seconds().items()}
        start, result = perf_counter(), pending_finish(tensors)
        seconds["postprocessing"] += perf_counter() - start
        return result._replace(seconds=seconds)

    return [Pending(tensors, partial(finish, untimed)) for tensors, untimed in pendings]


def _run_foreign(model: Any, batch: list[Input]) -> Pending:
    """Another project's meta-architecture has only `forward`, and gets one image at a time."""
    raw: list[Any] = []
    with model.sem_seg_head.register_forward_hook(lambda *call: raw.extend(tree_leaves(call[-1]))):
        (output,) = model(batch)
    floats = (leaf for leaf in raw if isinstance(leaf, Tensor) and leaf.is_floating_point())
    sums = {str(number): leaf.float().sum() for number, leaf in enumerate(floats)}
    return Pending(sums, lambda _: Result.from_output(output))
