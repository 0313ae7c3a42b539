"""`compare` and `tune` for any supported module."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.io.resume import ResumeLog, resume_key
from token_adapter.measure.environment import describe_environment
from token_adapter.metrics.metric import Metric
from token_adapter.setting import CONFIG_KEYS, Setting
from token_adapter.study.candidates import AXES
from token_adapter.study.screening import Screening
from token_adapter.study.trial import Candidate, Measurement, Trial
from token_adapter.study.tune import Goal, Tuned, find_setting
from token_adapter.study.variants import Variants


def compare(
    model: nn.Module,
    inputs: Iterable[Any],
    settings: Iterable[Mapping[str, Any] | Setting | Candidate],
    metrics: Sequence[Metric] = (),
    label: Callable[[Any], Any] | None = None,
    call: Callable[[Any, Any], Any] | None = None,
    resize: Callable[[Any, float], Any] | None = None,
    calibration: Any = None,
) -> list[Measurement]:
    """Run the unreduced model and each setting in turns. `model` is left as it is.

    A setting has the arguments of `apply`, and may have a `precision` and a `scale`; a `Candidate`
    is any other code. `call(model, input)` gives an output, `resize(input, scale)` a smaller
    input, and `label(input)` the truth. Without labels, the truth is the unreduced output.
    """
    variants = Variants.of_module(model, call, resize)
    variants.calibration = calibration
    candidates = [
        given
        if isinstance(given, Candidate)
        else variants.candidate(_setting(given, variants.base))
        for given in (variants.base, *settings)
    ]
    return Trial(metrics).run(candidates, inputs, label)


def _setting(given: Mapping[str, Any] | Setting, base: Setting) -> Setting:
    if isinstance(given, Setting):
        return replace(given, every_block=True)
    setting = base.with_keys(given)
    if given.keys() - {"encoder_r", *CONFIG_KEYS} and not setting.spans:
        raise InputError(f"the setting {dict(given)} reduces nothing: it needs l_m")
    return setting


def tune(
    model: nn.Module,
    inputs: Sequence[Any],
    metric: Metric,
    *,
    max_drop: float | None = None,
    speedup: float | None = None,
    latency_ms: float | None = None,
    label: Callable[[Any], Any] | None = None,
    call: Callable[[Any, Any], Any] | None = None,
    resize: Callable[[Any, float], Any] | None = None,
    importance: Callable[[Any, Any], Tensor] | None = None,
    stage: int = 3,
    axes: Collection[str] = AXES,
    methods: Sequence[str] | None = None,
    time_limit: float | None = None,
    resume: str | Path | None = None,
) -> Tuned:
    """Find the fastest setting within `max_drop`, or the best one at a speed. See `compare`.

    `importance(model, input)` runs the model and maps what matters in its output, (h, w).
    `time_limit` is in seconds. `resume` names a file that keeps the measurements; delete it
    after changing one of the functions given here.
    """
    goal = Goal(max_drop, speedup, latency_ms, time_limit, axes, methods)
    variants, log = Variants.of_module(model, call, resize, importance), None
    if resume:
        data = iter(inputs), map(label, inputs) if label else ()
        hardware = describe_environment(next(model.parameters()).device)["hardware"]
        facts = metric.name, stage, hardware, str(model)
        log = ResumeLog(Path(resume), resume_key(model, None, facts, data))
    return find_setting(Screening(variants, inputs, metric, label, log), goal, stage)
