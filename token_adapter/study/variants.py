"""One model in many settings at once. The variants share its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.calibration.file import Calibration
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import backbone_of, encoder_layers
from token_adapter.ops import backend
from token_adapter.patch.apply import applied_to, apply_setting, setting_of
from token_adapter.patch.calibrate import calibrate
from token_adapter.patch.copies import twin
from token_adapter.setting import Setting
from token_adapter.study.trial import Candidate


@dataclass(eq=False)
class Variants:
    """`model` has the `base` setting, which is unreduced, and is never changed."""

    model: nn.Module
    call: Callable[[Any, Any], Any]  # from a model and an input to an output; only this is timed
    resize: Callable[[Any, float], Any] | None = None  # from an input and a scale to an input
    importance: Callable[[Any, Any], Tensor] | None = None  # as `call`, to what `calibrate` needs
    finish: Callable[[Any, Any, Any], Any] = lambda model, source, output: output
    build_graphs: Callable[[Any], None] | None = None  # for the timings that are reported
    calibration: Calibration | None = None
    call_batch: Callable[[Any, list[Any]], list[Any]] | None = None  # `call`, for several at once
    # Maps a function over inputs, for a model: the calibration's loop.
    run_each: Callable[[Any, Any, Iterable[Any]], Iterable[Tensor]] | None = None

    def __post_init__(self) -> None:
        self.base = setting_of(self.model)
        self._by_precision = {self.base.precision: self.model}

    @classmethod
    def of_module(
        cls,
        model: nn.Module,
        call: Callable[[Any, Any], Any] | None = None,
        resize: Callable[[Any, float], Any] | None = None,
        importance: Callable[[Any, Any], Tensor] | None = None,
    ) -> Variants:
        """Take any supported module. All its blocks run on our operations, unreduced ones too."""
        if any(module.training for module in model.modules()):
            raise InputError("the model is in training mode: call model.eval() first")
        base = Setting(precision=setting_of(model).precision, every_block=True)
        importance = importance or getattr(type(model), "importance", None)
        unreduced = apply_setting(twin(model), base)
        return cls(unreduced, call or (lambda model, source: model(source)), resize, importance)

    def model_in(self, setting: Setting, calibration: Calibration | None = None) -> nn.Module:
        """Return a new twin of the model, with `setting` applied."""
        if setting.precision not in self._by_precision:
            cast = replace(self.base, precision=setting.precision)
            self._by_precision[cast.precision] = apply_setting(twin(self.model, True), cast)
        model = twin(self._by_precision[setting.precision])
        return apply_setting(model, setting, calibration or self.calibration_for(setting))

    def candidate(self, setting: Setting, model: nn.Module | None = None) -> Candidate:
        """Without its `model`, the setting runs as it would be shipped."""
        if model is None:
            model = self.model_in(setting)
            if self.build_graphs:
                self.build_graphs(model)
        name, family = setting.name_beside(self.base), setting.family_beside(self.base)
        run, finish = partial(self.call, model), partial(self.finish, model)
        candidate = Candidate(name, run, finish=finish, family=family, model=model)
        candidate.run_batch = self.call_batch and partial(self.call_batch, model)
        if setting.scale != 1:
            if (resize := self.resize) is None:
                raise InputError(
                    "a smaller input needs resize=, a function of an input and a scale"
                )
            candidate.prepare = lambda source: resize(source, setting.scale)
        return candidate

    def calibrate(self, inputs: Iterable[Any], stage: int) -> None:
        if self.importance is None:
            raise InputError("nothing says what in the output is important")
        model = twin(self.model)
        run: Any = partial(self.run_each, model) if self.run_each else map
        self.calibration = calibrate(model, inputs, partial(self.importance, model), stage, run)

    def calibration_for(self, setting: Setting) -> Calibration | None:
        if setting.needs_calibration:
            return self.calibration or applied_to(self.model).calibration
        return None

    def other_precisions(self) -> list[str]:
        """List the precisions that this device multiplies in, if the model is in float32."""
        backbone = backbone_of(self.model)
        blocks = backbone.stages[0] if backbone else encoder_layers(self.model)
        weights = list((blocks[0] if blocks else self.model).parameters())
        if self.base.precision != "fp32" or {weight.dtype for weight in weights} != {torch.float32}:
            return []
        return backend.fast_precisions(weights[0].device)
