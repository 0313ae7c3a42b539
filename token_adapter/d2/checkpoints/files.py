"""Finding and reading checkpoint files, without running any code that they hold."""

from __future__ import annotations

import io
import pickle
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import safetensors.torch
import torch
from detectron2.utils.file_io import PathManager

from token_adapter.d2.checkpoints.downloads import download
from token_adapter.d2.checkpoints.wrappers import unwrap
from token_adapter.d2.config.loading import PACKAGE
from token_adapter.d2.config.trust import HINT, files_are_trusted
from token_adapter.errors import InputError

PACKAGED = "token-adapter://"  # files beside the packaged configs
CLASSES_KEY = "token_adapter_classes_v1"
_MODEL_ZOO = "detectron2://", "https://dl.fbaipublicfiles.com/detectron2/"

# What pickles of numpy scalars and arrays refer to, under the names of numpy 1 and of numpy 2.
_NUMPY: dict[str, Any] = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
for _core in ("numpy.core", "numpy._core"):
    _NUMPY[f"{_core}.multiarray.scalar"] = np.float64(0).__reduce__()[0]
    _NUMPY[f"{_core}.multiarray._reconstruct"] = np.zeros(0).__reduce__()[0]
    _NUMPY[f"{_core}.numeric._frombuffer"] = np.zeros(1).__reduce_ex__(5)[0]
_DTYPES = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]


class _DataUnpickler(pickle.Unpickler):
    """Reads Detectron2's `.pkl` files, which hold numpy arrays or torch tensors."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _NUMPY:
            return _NUMPY[path]
        if path == "torch.storage._load_from_bytes":
            return _load_storage
        if path in ("collections.OrderedDict", "_codecs.encode", "torch._utils._rebuild_tensor_v2"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it holds a Python object, {path}; {HINT}")


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def locate(source: str, key: str = "MODEL.WEIGHTS") -> Path:
    """Return the file that `source` names, downloading a URL once."""
    if not source:
        raise InputError(f"{key} is empty: name a checkpoint file or URL")
    if source.startswith(PACKAGED):
        source = str(PACKAGE / "configs" / source.removeprefix(PACKAGED))
    if "://" not in source:
        path = Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"{key}: no such file: {source}")
        return path
    if source.startswith(_MODEL_ZOO[0]):
        source = source.replace(*_MODEL_ZOO, 1)
    if source.lower().startswith(("http://", "https://", "ftp://")):
        return download(source, key, _contents)
    try:  # a scheme that the user has registered with Detectron2
        path = Path(PathManager.get_local_path(source))
    except OSError as error:
        raise InputError(f"{key}: cannot get {source} ({error})") from error
    if not path.is_file():
        raise InputError(f"{key}: no such file: {source}")
    return path


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the file's contents, with the weights under `model`."""
    try:
        contents = _contents(path)
        return {**contents, "model": unwrap(contents)}
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read the checkpoint {path}: {error}") from error


def recorded_classes(source: str) -> list[dict[str, Any]]:
    """Return the classes that our training saved with the weights, if `source` is such a file."""
    if source.endswith(".pth") and is_zipfile(path := Path(source).expanduser()):
        return read_checkpoint(path).get(CLASSES_KEY, [])
    return []


def _contents(path: Path) -> Mapping[Any, Any]:
    try:
        contents = _read(path)
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        raise ValueError(_cause(error)) from error
    if isinstance(contents, torch.nn.Module):  # only from a trusted file
        return contents.state_dict()
    if not isinstance(contents, Mapping):
        raise ValueError(f"it holds a {type(contents).__name__}, not weights")
    return contents


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix == ".pkl":
        with path.open("rb") as file:
            unpickler = pickle.Unpickler if files_are_trusted() else _DataUnpickler
            return unpickler(file, encoding="latin1").load()
    plain: list[Any] = [Namespace, *_DTYPES, *((value, name) for name, value in _NUMPY.items())]
    with torch.serialization.safe_globals(plain):  # timm and DETR save their arguments
        return torch.load(
            path, map_location="cpu", weights_only=not files_are_trusted(), mmap=is_zipfile(path)
        )


def _cause(error: Exception) -> str:
    refused = re.search(r"GLOBAL (\S+)", str(error))
    if refused:
        return f"it holds a Python object, {refused[1]}; {HINT}"
    if "Python object" in str(error):
        return str(error)
    return f"it is cut short or not a checkpoint ({type(error).__name__})"
