"""Reading a model folder's settings. `d2/model_folder.py` writes such folders."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from token_adapter.d2.config.overrides import flatten
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.errors import InputError

FORMAT = 1
MANIFEST, CONFIG = "model.json", "config.yaml"


def read_manifest(folder: Path) -> dict[str, Any]:
    """`parts` maps config keys to places in the folder, and `files` each file to its hash."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a model folder: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] <= FORMAT:
            return {key: dict(manifest[key]) for key in ("parts", "files")}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a model folder's") from error
    raise InputError(
        f"{folder} has format {manifest['format']}, and this version reads up to {FORMAT}: "
        "update Token Adapter"
    )


def folder_settings(folder: Path) -> list[tuple[str, Any]]:
    """Return dotted config keys and their values, with paths that lead into the folder."""
    manifest = read_manifest(folder)
    for name in manifest["files"]:
        if not (folder / name).is_file():
            raise InputError(f"the model folder {folder} lacks its {name}")
    places = [(key, str(folder.resolve() / name)) for key, name in manifest["parts"].items()]
    return [*flatten(read_yaml(folder / CONFIG)), *places]
