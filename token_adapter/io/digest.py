"""Hashing by content, so that stored work is reused only for the same inputs."""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

PACKAGE = Path(__file__).parents[1]


def file_digest(path: str | os.PathLike[str]) -> str:
    hashed = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()


def digest(*parts: Any) -> str:
    """Hash nested values, tensors, arrays, pictures and other objects.

    A file's path, as text or not, stands for its contents too. A `Path` may name a folder.
    """
    hashed = hashlib.sha256()
    for piece in _pieces(parts, ()):
        hashed.update(piece.encode(errors="replace") if isinstance(piece, str) else piece)
    return hashed.hexdigest()[:16]


def _pieces(value: Any, within: tuple[int, ...]) -> Iterator[Any]:
    if id(value) in within:
        return
    within += (id(value),)
    if isinstance(value, str | os.PathLike):
        yield f"{os.fspath(value)!r},"
        is_folder = isinstance(value, Path) and value.is_dir()
        files = sorted(Path(value).rglob("*")) if is_folder else [value]
        yield from map(file_digest, filter(os.path.isfile, files))
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])), within)
    elif isinstance(value, list | tuple) and {*map(type, value)} <= {int, float}:
        yield repr(list(value))
    elif isinstance(value, list | tuple | Iterator):
        yield "["
        for item in value:
            yield from _pieces(item, within)
        yield "]"
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{value.shape}"
        yield _bytes_of(value)
    elif hasattr(value, "tobytes"):  # an array or a picture
        yield repr([getattr(value, fact, None) for fact in ("shape", "dtype", "size", "mode")])
        yield value.tobytes()
    elif isinstance(value, Enum) or not hasattr(value, "__dict__"):
        yield f"{value!r},"
    else:
        yield from _pieces(vars(value), within)


def model_digest(model: nn.Module) -> str:
    """Hash a model's weights and code: this package, torch, and the files of its modules."""
    modules = {inspect.getmodule(type(module)) for module in model.modules()}
    files = sorted(filter(None, (getattr(module, "__file__", None) for module in modules)))
    code = [file_digest(file) for file in files if Path(file).is_file()]
    return digest(model.state_dict(), str(torch.__version__), _package_digest(), code)


@cache
def _package_digest() -> list[str]:
    files = {*PACKAGE.rglob("*.py"), *(PACKAGE / "projects").rglob("*.py")}
    return [file_digest(file) for file in sorted(files)]


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Hash values alone, in the order of their names. Files record it, so it never changes."""
    hashed = hashlib.sha256()
    for name in sorted(tensors):
        hashed.update(_bytes_of(tensors[name]))
    return hashed.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
