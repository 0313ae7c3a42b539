"""Reading checkpoints, whatever their trainer saved around the weights, without running code."""

from __future__ import annotations

import io
import json
import pickle
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint

from token_adapter.d2.config.yaml_files import HINT, files_are_trusted
from token_adapter.errors import InputError

CLASSES_KEY, RECORD_KEY = "token_adapter_classes_v1", "token_adapter_config_v1"

# What pickles of numpy scalars and arrays refer to, under the names of numpy 1 and of numpy 2.
_NUMPY: dict[str, Any] = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
for _core in ("numpy.core", "numpy._core"):
    _NUMPY[f"{_core}.multiarray.scalar"] = np.float64(0).__reduce__()[0]
    _NUMPY[f"{_core}.multiarray._reconstruct"] = np.zeros(0).__reduce__()[0]
    _NUMPY[f"{_core}.numeric._frombuffer"] = np.zeros(1).__reduce_ex__(5)[0]
_DTYPES = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
# In order of preference: Detectron2, Lightning and MMEngine, PyTorch's recipes, DeepSpeed, others
_WRAPPERS = ("model", "state_dict", "model_state_dict", "module", "model_state", "net", "weights")
_PREFIXES = re.compile(
    r"^((module|model|net|network|_orig_mod|_forward_module)\.)+"
    r"|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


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
        raise InputError(f"it holds a Python object, {path}; {HINT}")


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the file's contents, with the weights under `model`."""
    with _reading(path):
        contents = _read(path)
        if isinstance(contents, torch.nn.Module):  # only from a trusted file
            contents = contents.state_dict()
        if not isinstance(contents, Mapping):
            raise InputError(f"it holds a {type(contents).__name__}, not weights")
        if CLASSES_KEY in contents and is_zipfile(path):  # torch ignores the archive's checksums
            with ZipFile(path) as archive:
                if archive.testzip():
                    raise InputError("it is damaged")
        return {**contents, "model": _bare_weights(contents)}


def mapped_weights(path: Path) -> dict[str, Tensor]:
    """Map the weights of a checkpoint into memory anew. Empty if its format cannot be mapped."""
    with _reading(path):
        contents = _read(path) if path.suffix == ".safetensors" or is_zipfile(path) else None
        return _bare_weights(contents) if isinstance(contents, Mapping) else {}


def read_record(path: Path) -> Mapping[str, Any]:
    """Return what we saved beside the weights, if `path` is such a file. No weight is read."""
    if not (path.is_file() and (path.suffix == ".safetensors" or is_zipfile(path))):
        return {}
    return _read_record(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size)


@lru_cache(maxsize=8)
def _read_record(path: Path, *version: int) -> dict[str, Any]:
    with _reading(path):
        contents = _read(path)  # both formats are only mapped into memory
    keys = (CLASSES_KEY, RECORD_KEY) if isinstance(contents, Mapping) else ()
    return {key: contents[key] for key in keys if key in contents}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can fail anywhere in a decoder
        damaged = f"it is cut short or not a checkpoint ({type(error).__name__})"
        cause = error if isinstance(error, InputError) else damaged
        raise InputError(f"cannot read the checkpoint {path}: {cause}") from error


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            texts = file.metadata() or {}
        record = {key: json.loads(texts[key]) for key in (CLASSES_KEY, RECORD_KEY) if key in texts}
        return safetensors.torch.load_file(path) | record
    if path.suffix == ".pkl":
        with path.open("rb") as file:
            unpickler = pickle.Unpickler if files_are_trusted() else _DataUnpickler
            return unpickler(file, encoding="latin1").load()
    plain: list[Any] = [Namespace, *_DTYPES, *((value, name) for name, value in _NUMPY.items())]
    with torch.serialization.safe_globals(plain):  # timm and DETR save their arguments
        is_trusted, is_zip = files_are_trusted(), is_zipfile(path)
        if is_zip and not is_trusted and (unsafe := get_unsafe_globals_in_checkpoint(path)):
            raise InputError(f"it holds a Python object, {unsafe[0]}; {HINT}")
        try:
            return torch.load(path, map_location="cpu", weights_only=not is_trusted, mmap=is_zip)
        except pickle.UnpicklingError as error:  # torch's older format cannot be asked which
            raise InputError(f"it is cut short or not a checkpoint, or has code; {HINT}") from error


def _bare_weights(contents: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return the tensors under the names that the bare model has."""
    tensors = _tensors(contents)
    if not tensors:
        raise InputError(f"it holds no weights, under {', '.join(_WRAPPERS)} or at its top")
    plain = {_PREFIXES.sub("", key): torch.as_tensor(value) for key, value in tensors.items()}
    if len(plain) < len(tensors):
        raise InputError("it holds several models under different prefixes")
    return plain


def _tensors(contents: Mapping[Any, Any], depth: int = 3) -> dict[str, Any]:
    for key in _WRAPPERS if depth else ():
        if isinstance(contents.get(key), Mapping) and (inner := _tensors(contents[key], depth - 1)):
            return inner
    return {
        key: value
        for key, value in contents.items()
        if isinstance(key, str) and isinstance(value, Tensor | np.ndarray)
    }
