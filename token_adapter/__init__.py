"""Faster dense prediction from existing weights, by running blocks on fewer tokens."""

from token_adapter import released as released  # first: it watches the imports that follow
from token_adapter.calibrating import calibrate, load_calibration
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.ops.backend import set_ops
from token_adapter.patching import apply, remove
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.merged import merge
from token_adapter.reduction.shrunk import Shrunk, Site
from token_adapter.reduction.table import register_method

__all__ = [
    "Groups",
    "InputError",
    "Shrunk",
    "Site",
    "UnsupportedModelError",
    "apply",
    "calibrate",
    "load_calibration",
    "merge",
    "register_method",
    "remove",
    "set_ops",
]
