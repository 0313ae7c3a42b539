"""Faster dense prediction from existing weights, by running blocks on fewer tokens."""

from token_adapter import released as released  # first: it watches the imports that follow
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.ops.backend import set_ops
from token_adapter.patching import apply, remove

__all__ = ["InputError", "UnsupportedModelError", "apply", "remove", "set_ops"]
