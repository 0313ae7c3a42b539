"""Faster dense prediction from existing weights, by running blocks on fewer tokens."""

from token_adapter import released as released  # first: it watches the imports that follow
from token_adapter.accelerating.choosing import accelerate
from token_adapter.calibrating import calibrate, load_calibration
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.ops.backend import set_ops
from token_adapter.patching import apply, remove
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.merged import merge
from token_adapter.reduction.shrunk import Shrunk, Site
from token_adapter.reduction.table import register_method
from token_adapter.saving import load_setting, save_setting

__all__ = [
    "Groups",
    "InputError",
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
