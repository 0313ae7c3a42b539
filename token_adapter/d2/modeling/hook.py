"""The hook that gives any meta-architecture the setting of its config."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.calibration.file import Calibration, load_calibration, locate_calibration
from token_adapter.d2.config.overrides import with_overrides
from token_adapter.hosts.discovery import foreign_attentions
from token_adapter.io.digest import file_digest
from token_adapter.patch.apply import Model, apply_setting
from token_adapter.setting import Setting


def attach(model: Model, cfg: CfgNode) -> Model:
    """Give `model` the config's reduction, precision and input scale, in place of any earlier."""
    setting = Setting.from_config(cfg)
    is_foreign = getattr(model, "borrows_blocks", False) or bool(foreign_attentions(model))
    setting = replace(setting, every_block=is_foreign)
    return apply_setting(model, setting, config_calibration(cfg))


def config_calibration(cfg: CfgNode) -> Calibration | None:
    if not cfg.MODEL.CALIBRATION:
        return None
    path = locate_calibration(cfg.MODEL.CALIBRATION).resolve()
    return _read_calibration(path, file_digest(path))


@lru_cache(maxsize=4)
def _read_calibration(path: Path, contents: str) -> Calibration:
    """Models that have the same calibration share what is folded from it."""
    return load_calibration(path)


def with_setting(cfg: CfgNode, setting: Setting) -> CfgNode:
    """Return a copy of `cfg` that says `setting`."""
    return with_overrides(cfg, setting.to_config())


def without_reduction(cfg: CfgNode) -> CfgNode:
    unreduced = cfg.clone()
    unreduced.MODEL.TOKEN_ADAPTER.update(L_M=0, MORE_SPANS=[], ENCODER_R=0.0)
    unreduced.MODEL.MaskDINO.TEST.DEC_LAYERS = 0
    return unreduced
