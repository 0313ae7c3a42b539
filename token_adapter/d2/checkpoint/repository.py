"""The files of a model as transformers and timm save it: in a folder, or on the model hub."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from token_adapter.errors import InputError

WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # each may be shards, with an index
_FILE_SUFFIXES = ".pth", ".pt", ".pkl", ".ckpt", ".bin", ".safetensors"


def is_repository(source: str) -> bool:
    """Whether `source` is a folder or has the form of a hub model's name."""
    path = Path(source).expanduser()
    if not source or path.exists():
        return bool(source) and path.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and path.suffix not in _FILE_SUFFIXES


def unreachable(source: str, key: str, error: BaseException) -> InputError:
    return InputError(
        f"cannot get {source} from the model hub ({type(error).__name__}). Copy its files "
        f"into a folder and add `{key} that/folder` to the command"
    )


def repository_file(source: str, name: str, key: str) -> Path | None:
    """Return None if the model has no such file or, offline, if the cache has none."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    try:
        return Path(hf_hub_download(source, name))
    except (RemoteEntryNotFoundError, LocalEntryNotFoundError):
        return None
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise unreachable(source, key, error) from error


def is_unknown(source: str, name: str) -> bool:
    """Whether the hub could not be asked for a file that `repository_file` did not find."""
    return not Path(source).expanduser().is_dir() and try_to_load_from_cache(source, name) is None


def read_settings(source: str, name: str, key: str) -> dict[str, Any]:
    """Return one of the JSON files, or nothing if the model lacks it."""
    if (path := repository_file(source, name, key)) is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{key}: {path} is damaged: {error}") from error


def weight_files(source: str, key: str) -> list[Path]:
    refuse_adapter(source, key)
    for name in WEIGHT_FILES:
        if whole := repository_file(source, name, key):
            return [whole]
        if places := read_settings(source, f"{name}.index.json", key).get("weight_map"):
            shards = {one: repository_file(source, one, key) for one in sorted({*places.values()})}
            if absent := [one for one, path in shards.items() if path is None]:
                raise InputError(f"{key}: {source} lacks the shard {absent[0]}")
            return list(filter(None, shards.values()))
    if is_unknown(source, WEIGHT_FILES[0]):
        raise unreachable(source, key, ConnectionError())
    raise InputError(
        f"{key}: {source} has no {' or '.join(WEIGHT_FILES)}, whole or in shards. "
        "Weights under another name load as a file: name that"
    )


def refuse_adapter(source: str, key: str) -> None:
    """Transformers would pass over one that lies beside the weights, unless peft is installed."""
    if any(Path(source).expanduser().glob("adapter_model.*")):
        raise InputError(
            f"{key}: {source} holds an adapter such as LoRA. Merge it with peft's "
            "merge_and_unload(), and save the result into a new folder with save_pretrained"
        )
