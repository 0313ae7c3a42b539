"""Reading the settings of a model folder or an ONNX file, which `d2` itself writes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from token_adapter.d2.config.yaml_files import read_config_file
from token_adapter.errors import InputError
from token_adapter.io.digest import file_digest

FORMAT, ONNX_FORMAT = 1, 2
MANIFEST, CONFIG = "model.json", "config.yaml"


def read_manifest(folder: Path) -> dict[str, Any]:
    """`parts` maps config keys to paths in the folder, and `files` each file to its hash."""
    path = folder / MANIFEST
    if not path.is_file() and (folder / "config.json").is_file():
        raise InputError(
            f"{folder} is from save_pretrained: name its model's config, such as "
            "coco/sam/vit_base, and add the folder as MODEL.WEIGHTS"
        )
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


def folder_settings(folder: Path) -> dict[str, Any]:
    """Return its config, with paths that lead into the folder."""
    manifest = read_manifest(folder)
    for name, recorded in manifest["files"].items():
        if not (folder / name).is_file():
            raise InputError(f"the model folder {folder} lacks its {name}")
        if name != CONFIG and file_digest(folder / name) != recorded:  # which may be edited
            raise InputError(f"{folder / name} is damaged, or not the file that was saved there")
    paths = {key: str(folder.resolve() / name) for key, name in manifest["parts"].items()}
    return read_config_file(folder / CONFIG) | paths


def onnx_settings(path: Path) -> dict[str, Any]:
    """Return the config keys under which a ready ONNX file is a model."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
        if metadata["format"] > ONNX_FORMAT:
            raise InputError(f"{path} has format {metadata['format']}: update Token Adapter")
        columns = metadata["class_names"], metadata["class_ids"], metadata["class_is_thing"]
        classes = [
            {"name": name, "id": category_id, "isthing": is_thing}
            for name, category_id, is_thing in zip(*columns, strict=True)
        ]
        return {
            "MODEL.META_ARCHITECTURE": "TokenAdapterOnnx",
            "MODEL.WEIGHTS": str(path.resolve()),
            "MODEL.ONNX": {key.upper(): metadata[key] for key in ("tasks", "threshold", "setting")},
            "MODEL.DEVICE": "cpu",
            "MODEL.CLASSES": classes,
            "MODEL.SEM_SEG_HEAD.NUM_CLASSES": len(classes),
            "INPUT": {"FORMAT": "RGB", "MIN_SIZE_TEST": 0},
            "TEST.DETECTIONS_PER_IMAGE": metadata["detections"],
        }
    except (DecodeError, json.JSONDecodeError, KeyError) as error:
        raise InputError(
            f"{path} is damaged, or not from this version's `export --scope ready`"
        ) from error
