"""A config's model as the subject of a search."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from token_adapter.calibrating import calibrate
from token_adapter.d2.config.loading import with_overrides
from token_adapter.d2.study.settings import Setting, changed
from token_adapter.d2.study.sources import Source
from token_adapter.d2.study.workshop import Workshop
from token_adapter.modeling.hook import attach
from token_adapter.settings import Span
from token_adapter.study.choices import Choice
from token_adapter.study.subject import Subject
from token_adapter.study.trial import Entrant


class ConfigSubject(Subject):
    """The search itself builds no graphs: each candidate would. The final timing does, if asked."""

    def __init__(self, cfg: CfgNode, whole_model: bool) -> None:
        self.graphs = {key: cfg.MODEL[key] for key in ("COMPILE", "CUDA_GRAPHS")}
        plain = with_overrides(cfg, {f"MODEL.{key}": False for key in self.graphs})
        self.shop = Workshop(plain, whole_model)
        super().__init__(self.shop.unreduced, cfg.MODEL.TOKEN_ADAPTER.STAGE)
        self.can_calibrate = bool(cfg.MODEL.WEIGHTS)
        self.has_encoder &= whole_model

    def config(self, choice: Choice, shipped: bool = True) -> CfgNode:
        """Return the choice as a config, but for its calibration and, in a search, its scale."""
        first, *more = map(_keys, choice.spans or [Span(stage=self.stage)])
        cfg = changed(self.shop.cfg, **first, MORE_SPANS=more, ENCODER_R=choice.encoder_r)
        cfg.MODEL.PRECISION = choice.precision or cfg.MODEL.PRECISION
        if self.calibration_for(choice) is not None or self.shop.cfg.MODEL.PRECISION != "int8":
            cfg.MODEL.CALIBRATION = ""
        if shipped:
            cfg.MODEL.update(self.graphs)
            cfg.INPUT.SCALE_TEST = round(cfg.INPUT.SCALE_TEST * choice.scale, 6)
        return cfg

    def module(self, choice: Choice, with_graphs: bool = False) -> nn.Module:
        cfg = self.config(choice, shipped=False)
        cfg.MODEL.update(self.graphs if with_graphs else {})
        return attach(self.shop.twin(cfg), cfg, self.calibration_for(choice))

    def entrant(self, choice: Choice, module: Any) -> Entrant:
        setting = Setting(self.config(choice, shipped=False), choice.scale)
        return replace(self.shop.entrant(setting, module), name=choice.name, family=choice.family)

    def as_shipped(self, choice: Choice) -> Entrant:
        return self.entrant(choice, self.module(choice, with_graphs=True))

    def calibrate(self, inputs: Iterable[Source]) -> None:
        items = (source.item for source in inputs)
        self.calibration = calibrate(self.shop.twin(self.shop.cfg), items, stage=self.stage)

    def other_precisions(self) -> list[str]:
        refused = ["int8"] * self.graphs["COMPILE"]
        return [name for name in super().other_precisions() if name not in refused]


def _keys(span: Span) -> dict[str, Any]:
    keys = {name.upper(): value for name, value in asdict(span).items()}
    for name in ("R", "RP"):
        keys[f"{name}_H"], keys[f"{name}_W"] = keys.pop(name)
    return keys
