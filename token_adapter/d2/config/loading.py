"""Finding a config, and reading its values from YAML files, a model folder or an ONNX file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.config.overrides import flatten
from token_adapter.d2.config.yaml_files import read_config_file, read_with_bases, read_yaml
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE, file_digest
from token_adapter.io.urls import hide_url

FORMAT, ONNX_FORMAT = 1, 2
MANIFEST, CONFIG = "model.json", "config.yaml"  # in a model folder
CHECKPOINT_SUFFIXES = ".pth", ".pt", ".pkl", ".ckpt", ".bin", ".safetensors"


def add_default_keys(cfg: CfgNode) -> None:
    projects = sorted(PACKAGE.glob("projects/*/defaults.yaml"))
    for path in (PACKAGE / "d2/config/defaults.yaml", *projects):
        _add_missing(cfg, read_yaml(path))


def _add_missing(node: CfgNode, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Mapping):
            _add_missing(node.setdefault(key, CfgNode()), value)
        else:
            node.setdefault(key, value)


def find_config(name: str | Path) -> Path:
    """A file or model folder of that name comes before a packaged config."""
    stem = str(name).removeprefix("configs/").removesuffix(".yaml")
    path, packaged = Path(name).expanduser(), PACKAGE / "configs" / f"{stem}.yaml"
    if packaged.is_file() and not (path.is_file() or (path / MANIFEST).exists()):
        return packaged
    if not path.exists():
        raise InputError(
            f"no config file {hide_url(str(name))}, and no packaged config of that name"
        )
    return path


def read_layers(name: str | Path) -> list[tuple[Path, dict[str, Any]]]:
    """Return a config's files and their values, bases first."""
    path = find_config(name)
    if path.is_dir():
        return [(path / CONFIG, _folder_settings(path))]
    if path.suffix == ".onnx":
        return [(path, _onnx_settings(path))]
    if path.suffix == ".py":
        raise InputError(
            f"{name} is Python, and configs are YAML. In a lazy config's project, call "
            "token_adapter.apply"
        )
    if path.suffix in CHECKPOINT_SUFFIXES:
        raise InputError(
            f"{name} is a checkpoint: name its model's config, and add it as MODEL.WEIGHTS"
        )
    return read_with_bases(path)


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


def _folder_settings(folder: Path) -> dict[str, Any]:
    """Return its config, with paths that lead into the folder."""
    manifest = read_manifest(folder)
    for name, recorded in manifest["files"].items():
        if not (folder / name).is_file():
            raise InputError(f"the model folder {folder} lacks its {name}")
        if name != CONFIG and file_digest(folder / name) != recorded:  # which may be edited
            raise InputError(f"{folder / name} is damaged, or not the file that was saved there")
    paths = {key: str(folder.resolve() / name) for key, name in manifest["parts"].items()}
    return read_config_file(folder / CONFIG) | paths


def _onnx_settings(path: Path) -> dict[str, Any]:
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


def input_files(name: str | Path, cfg: CfgNode) -> list[Path]:
    """List the files of a config, and those that it names."""
    path = find_config(name)
    is_yaml = not (path.is_dir() or path.suffix == ".onnx")
    configs = [file for file, _ in read_with_bases(path)] if is_yaml else [path]
    models, datasets = (
        [Path(text).expanduser() for _, text in flatten(node) if text and isinstance(text, str)]
        for node in ({**cfg.MODEL, "TUNED": None}, cfg.DATASETS)
    )
    # Unlike Path.is_dir, this takes text that is too long for a path, such as a prompt.
    folders = list(filter(os.path.isdir, configs + models))
    return configs + models + datasets + [file for folder in folders for file in folder.rglob("*")]
