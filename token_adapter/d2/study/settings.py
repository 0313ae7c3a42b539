"""The settings that a study tries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from token_adapter.d2.config.loading import with_overrides
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import find_backbone
from token_adapter.hosts.modules import MergesQueries
from token_adapter.modeling.hook import describe_reduction, spans_from_config, without_reduction
from token_adapter.settings import METHODS

CONTROL_SCALES = (0.85, 0.7)


@dataclass(frozen=True, eq=False)
class Setting:
    cfg: CfgNode
    scale: float = 1.0  # of the input's sides: the control that every method has to beat

    @property
    def name(self) -> str:
        reduction, smaller = describe_reduction(self.cfg), f"input x {self.scale:g}"
        if self.scale == 1:
            return reduction
        return smaller if reduction == "unreduced" else f"{reduction}; {smaller}"

    @property
    def family(self) -> str:
        """Name the series of a plot that this setting belongs to."""
        parts = [span.method for span in spans_from_config(self.cfg)[:1]]
        parts += ["encoder"] * bool(self.cfg.MODEL.TOKEN_ADAPTER.ENCODER_R)
        return " + ".join(parts + ["smaller input"] * (self.scale != 1)) or "unreduced"


def changed(cfg: CfgNode, **keys: Any) -> CfgNode:
    """Return `cfg` with keys of `MODEL.TOKEN_ADAPTER` changed. `R` sets both ratios."""
    if "R" in keys:
        keys = dict.fromkeys(("R_H", "R_W"), keys.pop("R")) | keys
    result = with_overrides(cfg, {f"MODEL.TOKEN_ADAPTER.{key}": keys[key] for key in keys})
    spans_from_config(result)
    return result


def parse_setting(cfg: CfgNode, text: str) -> Setting:
    """Read `METHOD=adaptive,L_B=9,L_M=9,R=0.3`, which may also hold a `SCALE`."""
    try:
        pairs = (part.split("=") for part in text.split(","))
        keys = {key.strip().upper(): value.strip() for key, value in pairs}
        scale = float(keys.pop("SCALE", 1))
    except ValueError as error:
        raise InputError(f"a setting looks like METHOD=lines,L_B=9,L_M=9, got {text!r}") from error
    if not 0 < scale <= 1:
        raise InputError(f"SCALE must be above 0 and at most 1, got {scale}")
    return Setting(changed(without_reduction(cfg), **keys), scale)


def stack_depth(cfg: CfgNode, model: nn.Module) -> int:
    """Count the blocks of the configured stage, or of a plain ViT."""
    backbone = find_backbone(model)
    return len(backbone.stages[cfg.MODEL.TOKEN_ADAPTER.STAGE - 1 if backbone.host.is_swin else 0])


def last_blocks(cfg: CfgNode, depth: int, count: int, **keys: Any) -> CfgNode:
    return changed(cfg, L_B=depth - count, L_M=count, **keys)


def usual_settings(cfg: CfgNode, model: nn.Module) -> list[Setting]:
    """Return the config's own setting, each method on three spans, and the encoder's reduction."""
    plain, depth = without_reduction(cfg), stack_depth(cfg, model)
    counts = sorted({-(-depth // 4), -(-depth // 2), depth})
    configs = [cfg, *(last_blocks(plain, depth, n, METHOD=m) for m in METHODS for n in counts)]
    if cfg.MODEL.WEIGHTS and any(isinstance(part, MergesQueries) for part in model.modules()):
        configs.append(changed(plain, ENCODER_R=0.5))
    return [Setting(one) for one in configs]


def with_baselines(cfg: CfgNode, settings: list[Setting]) -> list[Setting]:
    """Put the unreduced model first, add the controls if there is none, and drop repeats."""
    plain = without_reduction(cfg)
    if all(setting.scale == 1 for setting in settings):
        settings = settings + [Setting(plain, scale) for scale in CONTROL_SCALES]
    distinct: dict[tuple[object, ...], Setting] = {}
    for setting in (Setting(plain), *settings):
        distinct.setdefault((setting.name, *spans_from_config(setting.cfg)), setting)
    return list(distinct.values())
