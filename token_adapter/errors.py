"""Errors that the user can put right. Commands print them without a traceback."""

from __future__ import annotations


class InputError(ValueError):
    """A setting, file or dataset cannot be used. The message names the cause."""


class UnsupportedModelError(InputError, TypeError):
    """The model has nothing that can be reduced."""
