"""The model of a study, and how to run it with a given choice."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.calibrating import calibrate
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import find_backbone
from token_adapter.hosts.modules import MergesQueries
from token_adapter.measure.copies import castable_twin, twin
from token_adapter.ops import backend, int8
from token_adapter.ops.linear import PRECISIONS, set_precision
from token_adapter.patching import Model, apply_spans
from token_adapter.study.choices import Choice
from token_adapter.study.trial import Entrant


class Subject(ABC):
    """`model` is unreduced, and is never changed. Spans are searched in its `stage`."""

    can_shrink = can_calibrate = True

    def __init__(self, model: nn.Module, stage: int) -> None:
        self.model, self.stage = model, stage
        self.calibration: Any = None
        self.backbone = find_backbone(model)
        self.depth = len(self.backbone.stack(stage))
        self.has_encoder = any(isinstance(part, MergesQueries) for part in model.modules())

    @abstractmethod
    def module(self, choice: Choice) -> nn.Module:
        """Return a new twin of the model, with `choice` applied."""

    @abstractmethod
    def entrant(self, choice: Choice, module: Any) -> Entrant: ...

    @abstractmethod
    def calibrate(self, inputs: Iterable[Any]) -> None:
        """Set `calibration`."""

    def as_shipped(self, choice: Choice) -> Entrant:
        """Return the entrant whose time is reported."""
        return self.entrant(choice, self.module(choice))

    def other_precisions(self) -> list[str]:
        """List the precisions that this device multiplies in, if the model is in float32."""
        weight = next(self.backbone.stages[0][0].parameters())
        dtypes = {one.dtype for one in self.backbone.stages[0][0].parameters()}
        if dtypes != {torch.float32} or int8.is_enabled(self.model):
            return []
        if not weight.is_cpu:
            return ["fp16", "bf16"]
        names = ["bf16"] * bool(backend._x86_support().get(torch.bfloat16))
        with suppress(InputError):
            int8.require_support()
            names.append("int8")
        return names

    def calibration_for(self, choice: Choice) -> Any:
        return self.calibration if choice.needs_calibration or choice.precision == "int8" else None


class ModuleSubject(Subject):
    """Any supported module. All of its blocks run on our operations, the unreduced ones too."""

    def __init__(
        self,
        model: nn.Module,
        call: Callable[[Any, Any], Any] | None = None,
        resize: Callable[[Any, float], Any] | None = None,
        importance: Callable[[Any, Any], Tensor] | None = None,
        stage: int = 3,
    ) -> None:
        if any(module.training for module in model.modules()):
            raise InputError("the model is in training mode: call model.eval() first")
        super().__init__(apply_spans(twin(model), (), every_block=True), stage)
        self._call, self._resize, self._importance = call or _called, resize, importance
        self._cast = {"": self.model}
        self.can_shrink = resize is not None
        self.can_calibrate = importance is not None or hasattr(model, "importance")

    def module(self, choice: Choice) -> nn.Module:
        if choice.precision not in self._cast:
            self._cast[choice.precision] = with_precision(castable_twin(self.model), choice)
        return with_spans(twin(self._cast[choice.precision]), choice, self.calibration_for(choice))

    def entrant(self, choice: Choice, module: Any) -> Entrant:
        entrant = Entrant(choice.name, partial(self._call, module), family=choice.family)
        if choice.scale != 1:
            if (resize := self._resize) is None:
                raise InputError(
                    "a smaller input needs resize=, a function of an input and a scale"
                )
            entrant.prepare = lambda source: resize(source, choice.scale)
        return entrant

    def calibrate(self, inputs: Iterable[Any]) -> None:
        model = twin(self.model)
        importance = self._importance and partial(self._importance, model)
        self.calibration = calibrate(model, inputs, importance, stage=self.stage)


def with_precision(model: Model, choice: Choice) -> Model:
    """Cast the blocks, whose inputs our operations cast in turn. The rest stays as it is."""
    if choice.precision:
        if choice.precision not in PRECISIONS:
            known = ", ".join(PRECISIONS)
            raise InputError(f"precision must be one of {known}, got {choice.precision!r}")
        for stage in find_backbone(model).stages:
            for block in stage:
                set_precision(block, PRECISIONS[choice.precision])
    return model


def with_spans(model: Model, choice: Choice, calibration: Any) -> Model:
    spans, method = choice.spans, choice.encoder_method
    return apply_spans(model, spans, choice.encoder_r, calibration, True, method)


def _called(model: nn.Module, inputs: Any) -> Any:
    return model(inputs)
