"""The files of a model as transformers and timm save it: in a folder, or on the model hub.

A hub model is `owner/name`, or `owner/name@revision`. The hub is asked only for files that its
cache lacks, so a cached model starts without a network.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

from token_adapter.d2.config.loading import CHECKPOINT_SUFFIXES
from token_adapter.errors import InputError
from token_adapter.io.urls import hide_secrets

_WEIGHT_FILES = [
    name + index
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


def is_repository(source: str) -> bool:
    """Whether `source` is a folder or has the form of a hub model's name."""
    path = Path(source).expanduser()
    if not source or path.exists():
        return bool(source) and path.is_dir()
    has_form = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", source)
    return bool(has_form) and path.suffix not in CHECKPOINT_SUFFIXES


def repository_file(source: str, key: str, *names: str) -> Path | None:
    """Return the first of `names` that is on disk, or else the first that the hub has."""
    if (folder := Path(source).expanduser()).is_dir():
        return next((folder / name for name in names if (folder / name).is_file()), None)
    model, _, revision = source.partition("@")
    # Each is a path, or None if it was never asked for, or else a mark that the model lacks it.
    config, *cached = (
        try_to_load_from_cache(model, name, revision=revision or None)
        for name in ("config.json", *names)
    )
    if paths := [Path(path) for path in cached if isinstance(path, str)]:
        return paths[0]
    if isinstance(config, str):  # a branch may have moved on, and all files must be of one commit
        revision = Path(config).parent.name
    for name in (name for name, path in zip(names, cached, strict=True) if path is None):
        try:
            return Path(hf_hub_download(model, name, revision=revision or None))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            cause = error.__cause__
            if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
                continue  # a mirror's answer for a missing file
            raise InputError(
                f"cannot get {source} from the model hub ({_causes(error)}). Copy its files into "
                f"a folder and add `{key} that/folder` to the command"
            ) from error
    return None


def _causes(error: BaseException) -> str:
    """The hub's client wraps a refused connection or a bad certificate in an error of its own."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    text = hide_secrets(f"{type(error).__name__}: {' '.join(lines[:2])}")
    return f"{text}; {_causes(error.__cause__)}" if error.__cause__ else text


def read_settings(source: str, name: str, key: str) -> dict[str, Any]:
    """Return one of the JSON files, or nothing if the model lacks it."""
    if (path := repository_file(source, key, name)) is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{key}: {path} is damaged: {error}") from error


def weight_files(source: str, key: str) -> list[Path]:
    # Transformers would pass over an adapter beside the weights, unless peft is installed.
    if any(Path(source).expanduser().glob("adapter_model.*")):
        raise InputError(
            f"{key}: {source} holds an adapter such as LoRA. Merge it with peft's "
            "merge_and_unload(), and save the result into a new folder with save_pretrained"
        )
    if (path := repository_file(source, key, *_WEIGHT_FILES)) is None:
        raise InputError(
            f"{key}: {source} has no model.safetensors or pytorch_model.bin, whole or in shards. "
            "Weights under another name load as a file: name that"
        )
    if path.suffix != ".json":
        return [path]
    shards = []
    for name in sorted({*read_settings(source, path.name, key).get("weight_map", {}).values()}):
        if (shard := repository_file(source, key, name)) is None:
            raise InputError(f"{key}: {source} lacks the shard {name}")
        shards.append(shard)
    return shards
