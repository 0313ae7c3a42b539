"""Finding a config, and reading its values from YAML files, a model folder or an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.config.overrides import flatten
from token_adapter.d2.config.stored import CONFIG, MANIFEST, folder_settings, onnx_settings
from token_adapter.d2.config.yaml_files import read_with_bases, read_yaml
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE
from token_adapter.io.urls import hide_url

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
        return [(path / CONFIG, folder_settings(path))]
    if path.suffix == ".onnx":
        return [(path, onnx_settings(path))]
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
