"""Building a checked config from a YAML file and overrides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from token_adapter.d2.config.checkpoint_defaults import take_checkpoints_keys
from token_adapter.d2.config.overrides import flatten, merge, pair_up, require_choice
from token_adapter.d2.config.stored import CONFIG, MANIFEST, folder_settings, onnx_settings
from token_adapter.d2.config.yaml_files import read_with_bases, read_yaml
from token_adapter.d2.data.coco_format import CLASS_ORDERS
from token_adapter.d2.data.own_data import register_own_dataset
from token_adapter.d2.modeling.meta_arch import own_architectures
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE
from token_adapter.ops.backend import OPS
from token_adapter.setting import Setting

_DATASETS = {
    f"coco_2017_{split}_panoptic_with_sem_seg": f"coco_2017_{split}_panoptic"
    for split in ("train", "val")
} | {
    "ade20k_sem_seg_val": "token_adapter_ade20k_val",
    "cityscapes_fine_sem_seg_val": "token_adapter_cityscapes_val",
}
_NOT_CONFIGS = {
    ".py": "Python, and configs are YAML. In a lazy config's project, call token_adapter.apply",
    **dict.fromkeys(
        (".pth", ".pt", ".pkl", ".ckpt", ".bin", ".safetensors"),
        "a checkpoint: name its model's config, and add it as MODEL.WEIGHTS",
    ),
}


class _Layer(NamedTuple):
    file: Path | None  # None for the overrides
    pairs: list[tuple[str, Any]]


def add_token_adapter_config(cfg: CfgNode) -> None:
    """Add the keys of Token Adapter and of its models. Keys that `cfg` has keep their values."""
    own_architectures()
    for path in (
        PACKAGE / "d2/config/defaults.yaml",
        *sorted(PACKAGE.glob("projects/*/defaults.yaml")),
    ):
        _add_missing(cfg, read_yaml(path))


def load_config(path: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read a config of this project or an official one, then `KEY, value, ...` overrides.

    `path` is a YAML or ONNX file, a model folder, or a packaged config's name.
    """
    cfg = get_cfg()
    add_token_adapter_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [*_layers(path), _Layer(None, pair_up(overrides))]
    try:
        for file, pairs in layers:
            merge(cfg, pairs, file)
    except InputError:
        _refuse_another_model(cfg, layers, path)
        raise
    _adopt(cfg)
    own = [pairs for file, pairs in layers if not (file and _is_packaged(file))]
    take_checkpoints_keys(cfg, {key for pairs in own for key, _ in pairs})
    _check_normalisation(cfg)
    require_choice(cfg, "DATASETS.CLASS_ORDER", CLASS_ORDERS)
    for split in ("TRAIN", "TEST"):
        names = (_DATASETS.get(str(name), str(name)) for name in cfg.DATASETS[split])
        if any((files := cfg.DATASETS[f"{split}_FILES"]).values()):
            cfg.DATASETS[split] = (
                register_own_dataset(split, files, order=cfg.DATASETS.CLASS_ORDER),
            )
        else:
            cfg.DATASETS[split] = tuple(dict.fromkeys(names) if split == "TEST" else names)
    require_choice(cfg, "INPUT.FORMAT", ["RGB", "BGR"])
    cfg.MODEL.PRECISION = Setting.from_config(cfg).precision
    require_choice(cfg, "MODEL.OPS", OPS)
    return cfg


def _adopt(cfg: CfgNode) -> None:
    for kind in own_architectures():
        kind.adopt_config(cfg)


def _refuse_another_model(cfg: CfgNode, layers: Sequence[_Layer], path: str | Path) -> None:
    """That would explain all its unknown keys at once."""
    values = {key: value for layer in layers for key, value in layer.pairs}
    if layers[0].pairs and not any(key[:1].isupper() for key, _ in layers[0].pairs):
        raise InputError(f"{path} is not a Detectron2 config, whose keys are like MODEL.WEIGHTS")
    cfg.MODEL.META_ARCHITECTURE = str(values.get("MODEL.META_ARCHITECTURE", "GeneralizedRCNN"))
    _adopt(cfg)
    if (name := cfg.MODEL.META_ARCHITECTURE) not in META_ARCH_REGISTRY:
        name = "Mask2Former or MaskFormer" if name == "MaskFormer" else name
        raise InputError(
            f"{path} is a config of another model, {name}. We have MaskDINO, Segmenter, SAM and "
            "OWL-ViT. Any other with a Swin or a ViT can call token_adapter.d2.attach in its "
            "own code"
        )


def _check_normalisation(cfg: CfgNode) -> None:
    for key in ("PIXEL_MEAN", "PIXEL_STD"):
        values = cfg.MODEL[key] = [float(value) for value in cfg.MODEL[key]]
        if len(values) != 3 or not all(map(math.isfinite, values)):
            raise InputError(f"MODEL.{key} needs three numbers, one a channel: got {values}")
    if min(values) < 1:
        raise InputError(f"MODEL.PIXEL_STD is for values from 0 to 255, not 0 to 1: got {values}")


def _is_packaged(file: Path) -> bool:
    return file.resolve().is_relative_to((PACKAGE / "configs").resolve())


def _layers(path: str | Path) -> Iterator[_Layer]:
    found = find_config(path)
    if found.is_dir():
        yield _Layer(found / CONFIG, folder_settings(found))
    elif found.suffix == ".onnx":
        yield _Layer(found, onnx_settings(found))
    elif found.suffix in _NOT_CONFIGS:
        raise InputError(f"{path} is {_NOT_CONFIGS[found.suffix]}")
    else:
        yield from (_layer_of(file, values) for file, values in read_with_bases(found))


def _layer_of(file: Path, values: dict[str, Any]) -> _Layer:
    for kind in own_architectures():
        values = dict(kind.translate_config(values, file))
    pairs = []
    for key, value in flatten(values):
        # So that the two can be moved together.
        is_beside = key == "MODEL.CALIBRATION" and (file.parent / str(value)).is_file()
        pairs.append((key, str(file.parent.resolve() / value) if is_beside else value))
    return _Layer(file, pairs)


def input_files(path: str | Path, cfg: CfgNode) -> list[Path]:
    """List the files of the config at `path`, and those that it names."""
    found = find_config(path)
    is_yaml = not (found.is_dir() or found.suffix == ".onnx")
    own = [file for file, _ in read_with_bases(found)] if is_yaml else [found]
    models, data = (
        [Path(text).expanduser() for _, text in flatten(node) if text and isinstance(text, str)]
        for node in (cfg.MODEL, cfg.DATASETS)
    )
    inside = [file for one in own + models if one.is_dir() for file in one.rglob("*")]
    return own + models + data + inside


def find_config(path: str | Path) -> Path:
    name = str(path).removeprefix("configs/").removesuffix(".yaml")
    own, packaged = Path(path).expanduser(), PACKAGE / "configs" / f"{name}.yaml"
    if own.exists() and not (own.is_dir() and packaged.is_file() and not (own / MANIFEST).exists()):
        return own
    if not packaged.is_file():
        raise InputError(f"no config file {path}, and no packaged config of that name")
    return packaged


def _add_missing(node: CfgNode, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Mapping):
            _add_missing(node.setdefault(key, CfgNode()), value)
        else:
            node.setdefault(key, value)
