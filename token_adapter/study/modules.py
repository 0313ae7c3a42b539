"""`compare` and `tune` for any supported module."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from token_adapter.errors import InputError
from token_adapter.measure.environment import describe_environment
from token_adapter.settings import Span
from token_adapter.study.candidates import AXES
from token_adapter.study.choices import Choice
from token_adapter.study.lab import UNCHANGED, Lab, Progress, logged
from token_adapter.study.metrics import Metric
from token_adapter.study.notebook import Notebook
from token_adapter.study.subject import ModuleSubject
from token_adapter.study.trial import Contest, Entrant, Result
from token_adapter.study.tuning import Tuned, Wish, find_setting


def compare(
    model: nn.Module,
    inputs: Iterable[Any],
    settings: Iterable[Mapping[str, Any] | Choice | Entrant],
    metrics: Sequence[Metric] = (),
    label: Callable[[Any], Any] | None = None,
    call: Callable[[Any, Any], Any] | None = None,
    resize: Callable[[Any, float], Any] | None = None,
    calibration: Any = None,
) -> list[Result]:
    """Run the unreduced model and each setting in turns. `model` is left as it is.

    A setting has the arguments of `apply`, and may have a `precision` and a `scale`; an `Entrant`
    is any other code. `call(model, input)` gives an output, `resize(input, scale)` a smaller
    input, and `label(input)` the truth. Without labels, the truth is the unreduced output.
    """
    chosen = [one if isinstance(one, Choice | Entrant) else _choice(one) for one in settings]
    subject = ModuleSubject(model, call, resize, stage=1)
    subject.calibration = calibration
    entrants = [
        one if isinstance(one, Entrant) else subject.as_shipped(one) for one in (UNCHANGED, *chosen)
    ]
    return Contest(entrants, metrics).run(inputs, label).results()


def _choice(setting: Mapping[str, Any]) -> Choice:
    keys = dict(setting)
    others = {key: keys.pop(key) for key in ("encoder_r", "precision", "scale") if key in keys}
    more = keys.pop("more_spans", ())
    first = Span().updated(keys)
    spans = tuple(span for span in (first, *map(first.updated, more)) if span.l_m)
    if keys and not spans:
        raise InputError(f"the setting {dict(setting)} reduces nothing: it needs l_m")
    return replace(Choice(spans), **others)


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
    progress: Progress = logged,
) -> Tuned:
    """Find the fastest setting within `max_drop`, or the best one at a speed. See `compare`.

    `importance(model, input)` runs the model and maps what matters in its output, (h, w).
    `time_limit` is in seconds. `resume` names a file that keeps the measurements; delete it
    after changing one of the functions given here.
    """
    wish = Wish(max_drop, speedup, latency_ms, time_limit, axes, methods)
    subject = ModuleSubject(model, call, resize, importance, stage)
    notebook = Notebook()
    if resume:
        labels = map(label, inputs) if label else ()
        where = describe_environment(next(model.parameters()).device)["hardware"]
        plain = [metric.name, stage, where, str(model)]
        notebook = Notebook(Path(resume), _digest([plain, model.state_dict()], inputs, labels))
    return find_setting(Lab(subject, inputs, metric, label, notebook, progress), wish)


def _digest(*groups: Iterable[Any]) -> str:
    """Objects that are neither tensors nor arrays go by their `repr`."""
    digest = hashlib.sha256()
    for leaf in (leaf for group in groups for item in group for leaf in tree_leaves(item)):
        if isinstance(leaf, Tensor):
            values = leaf.detach().cpu().contiguous().view(-1).view(torch.uint8)
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(values.numpy().data)
        else:
            digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
    return digest.hexdigest()
