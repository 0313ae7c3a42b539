"""The settings that a study tries."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from token_adapter.d2.config.loading import with_overrides
from token_adapter.hosts.discovery import find_backbone
from token_adapter.hosts.modules import MergesQueries
from token_adapter.modeling.hook import describe_reduction, spans_from_config, without_reduction
from token_adapter.reduction.table import METHODS
from token_adapter.study.plot import SMALLER_INPUT, UNREDUCED


@dataclass(frozen=True, eq=False)
class Setting:
    cfg: CfgNode
    scale: float = 1.0  # of the input's sides: the control that every method has to beat
    note: str = ""  # what else sets it apart, such as its precision

    @property
    def name(self) -> str:
        parts = [describe_reduction(self.cfg), f"input x {self.scale:g}" * (self.scale != 1)]
        return "; ".join(p for p in (*parts, self.note) if p not in ("", UNREDUCED)) or UNREDUCED

    @property
    def family(self) -> str:
        """Name the series of a plot that this setting belongs to."""
        parts = [span.method for span in spans_from_config(self.cfg)[:1]]
        parts += ["encoder"] * bool(self.cfg.MODEL.TOKEN_ADAPTER.ENCODER_R)
        parts += [SMALLER_INPUT] * (self.scale != 1)
        parts += [self.cfg.MODEL.PRECISION] * self.note.endswith(self.cfg.MODEL.PRECISION)
        return " + ".join(parts) or self.note or UNREDUCED


def changed(cfg: CfgNode, **keys: Any) -> CfgNode:
    """Return `cfg` with keys of `MODEL.TOKEN_ADAPTER` changed. `R` sets both ratios."""
    if "R" in keys:
        keys = dict.fromkeys(("R_H", "R_W"), keys.pop("R")) | keys
    result = with_overrides(cfg, {f"MODEL.TOKEN_ADAPTER.{key}": keys[key] for key in keys})
    spans_from_config(result)
    return result


def stack_depth(cfg: CfgNode, model: nn.Module) -> int:
    """Count the blocks of the configured stage, or of a plain ViT."""
    return len(find_backbone(model).stack(cfg.MODEL.TOKEN_ADAPTER.STAGE))


def last_blocks(cfg: CfgNode, depth: int, count: int, **keys: Any) -> CfgNode:
    return changed(cfg, L_B=depth - count, L_M=count, **keys)


def usual_settings(cfg: CfgNode, model: nn.Module) -> list[Setting]:
    """Return the config's own setting, each method on three spans, and the encoder's reduction.

    A method that needs a calibration is there only if the config uses it.
    """
    plain, depth = without_reduction(cfg), stack_depth(cfg, model)
    counts = sorted({-(-depth // 4), -(-depth // 2), depth})
    methods = [name for name, method in METHODS.items() if not method.calibrated]
    configs = [cfg, *(last_blocks(plain, depth, n, METHOD=m) for m in methods for n in counts)]
    if cfg.MODEL.WEIGHTS and any(isinstance(part, MergesQueries) for part in model.modules()):
        configs.append(changed(plain, ENCODER_R=0.5))
    return [Setting(one) for one in configs]


def distinct(settings: Iterable[Setting]) -> list[Setting]:
    """Drop repeats. Two that differ only in what their names leave out are named apart."""
    found: dict[tuple[object, ...], Setting] = {}
    for setting in settings:
        found.setdefault((setting.name, *spans_from_config(setting.cfg)), setting)
    return [_named_apart(one, found.values()) for one in found.values()]


def _named_apart(setting: Setting, others: Iterable[Setting]) -> Setting:
    own = setting.cfg.MODEL.TOKEN_ADAPTER
    namesakes = [one.cfg.MODEL.TOKEN_ADAPTER for one in others if one.name == setting.name]
    notes = [f"{key} {own[key]}" for key in own if any(one[key] != own[key] for one in namesakes)]
    return replace(setting, note="; ".join(filter(None, [setting.note, *notes])))
