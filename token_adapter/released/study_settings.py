from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.d2.study.grids import parse_grid
from token_adapter.d2.study.settings import Setting as Setting
from token_adapter.d2.study.settings import changed as changed
from token_adapter.d2.study.settings import distinct
from token_adapter.d2.study.settings import last_blocks as last_blocks
from token_adapter.d2.study.settings import stack_depth as stack_depth
from token_adapter.d2.study.settings import usual_settings as usual_settings
from token_adapter.errors import InputError
from token_adapter.modeling.hook import without_reduction

CONTROL_SCALES = (0.85, 0.7)


def parse_setting(cfg: CfgNode, text: str) -> Setting:
    """Read `METHOD=adaptive,L_B=9,L_M=9,R=0.3`, which may also hold a `SCALE`."""
    setting, *more = parse_grid(cfg, text)
    if more:
        raise InputError(f"{text!r} is a grid, not one setting")
    return setting


def with_baselines(cfg: CfgNode, settings: list[Setting]) -> list[Setting]:
    """Put the unreduced model first, add the controls if there is none, and drop repeats."""
    plain = without_reduction(cfg)
    if all(setting.scale == 1 for setting in settings):
        settings = settings + [Setting(plain, scale) for scale in CONTROL_SCALES]
    return distinct([Setting(plain), *settings])
