"""Errors that the user can put right. Commands print them without a traceback."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

# Only torch's CUDA allocator has an exception of its own. These are the words of its CPU allocator,
# C++, OpenCV, onnxruntime, the CUDA driver, cuBLAS and cuDNN.
_SIGNS_OF_NO_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "Insufficient memory",
    "Failed to allocate memory",
    "out of memory",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
)

Value = TypeVar("Value")


class InputError(ValueError):
    """A setting, file or dataset cannot be used. The message names the cause."""


class UnsupportedModelError(InputError, TypeError):
    """The model has nothing that can be reduced."""


class OutOfMemory(InputError):
    """An input does not fit in the memory, even alone."""


class Failure(NamedTuple):
    """Why an input has no result. The error's message names the input too."""

    name: object
    error: Exception


def attempt(
    name: object, work: Callable[[], Value], errors: tuple[type[Exception], ...] = (InputError,)
) -> Value | Failure:
    """Return what `work` makes of the input `name`, or a Failure: no memory, or one of `errors`."""
    try:
        return work()
    except errors as error:
        return Failure(name, error)
    except Exception as error:
        if not _lacks_memory(error):
            raise
    # Not the error itself, whose traceback holds the memory of the work that failed.
    return Failure(name, OutOfMemory(f"there is not enough memory for {name}"))


def _lacks_memory(error: BaseException | None) -> bool:
    """Say if `error` comes from a lack of memory. A graph's capture wraps that in another."""
    if error is None:
        return False
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    is_worded = any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)
    return is_typed or is_worded or _lacks_memory(error.__context__)


class SkippedFiles:
    """Names each file that a command goes on without. `check` fails the command at its end."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def add(self, failure: Failure, label: str = "skipped") -> None:
        if not isinstance(failure.error, InputError):  # the model's fault, so the rest fail too
            raise failure.error
        if str(failure.name) not in self.names:
            self.names.add(str(failure.name))
            print(f"{label}: {failure.error}", file=sys.stderr)

    def check(self, advice: str = "") -> None:
        if count := len(self.names):
            files = "1 file was" if count == 1 else f"{count} files were"
            raise InputError(f"{files} skipped{advice}")
