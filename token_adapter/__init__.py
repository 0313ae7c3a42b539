"""Faster dense prediction from existing weights, by running blocks on fewer tokens."""

from token_adapter.calibration.file import load_calibration
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.ops.backend import set_ops
from token_adapter.patch.apply import apply, load_setting, remove, save_setting
from token_adapter.patch.calibrate import calibrate
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.merging import merge
from token_adapter.reduction.methods import register_method
from token_adapter.reduction.shrunk import Shrunk, Site
from token_adapter.setting import Setting
from token_adapter.study.accelerate import accelerate

__all__ = [
    "Groups",
    "InputError",
    "Setting",
    "Shrunk",
    "Site",
    "UnsupportedModelError",
    "accelerate",
    "apply",
    "calibrate",
    "load_calibration",
    "load_setting",
    "merge",
    "register_method",
    "remove",
    "save_setting",
    "set_ops",
]
