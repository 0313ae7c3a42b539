"""Building a checked config from a YAML file and overrides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from token_adapter.d2.config.folder import MANIFEST, folder_settings
from token_adapter.d2.config.overrides import flatten, merge, pair_up
from token_adapter.d2.config.yaml_files import read_with_bases, read_yaml
from token_adapter.d2.data.coco_format import CLASS_ORDERS
from token_adapter.d2.data.own_data import register_own_dataset
from token_adapter.errors import InputError
from token_adapter.modeling.choices import require_choice
from token_adapter.modeling.hook import spans_from_config
from token_adapter.modeling.meta_arch import architecture
from token_adapter.ops.backend import OPS
from token_adapter.ops.linear import PRECISIONS
from token_adapter.projects.segmenter.variant import is_variant, translate_variant

PACKAGE = Path(__file__).parents[2]

# Registries refuse duplicates, so ours have names that can live beside the original package's.
_BACKBONES = {
    "D2SwinTransformer": "TokenAdapterSwin",
    "build_resnet_backbone": "TokenAdapterResNet",
}
_DATASETS = {
    f"coco_2017_{split}_panoptic_with_sem_seg": f"coco_2017_{split}_panoptic"
    for split in ("train", "val")
} | {
    "ade20k_sem_seg_val": "token_adapter_ade20k_val",
    "cityscapes_fine_sem_seg_val": "token_adapter_cityscapes_val",
}


def add_token_adapter_config(cfg: CfgNode) -> None:
    """Add the keys of Token Adapter and of its models. Keys that `cfg` has keep their values."""
    for path in (
        PACKAGE / "modeling/defaults.yaml",
        PACKAGE / "d2/config/defaults.yaml",
        *sorted(PACKAGE.glob("projects/*/defaults.yaml")),
    ):
        _add_missing(cfg, read_yaml(path))


def load_config(path: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read a config of this project or an official one, then `KEY, value, ...` overrides.

    `path` is a file, a model folder, or a packaged config such as `coco/instance/swin_large`.
    """
    cfg = get_cfg()
    add_token_adapter_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    merge(cfg, _settings(path) + pair_up(overrides))

    if cfg.MODEL.META_ARCHITECTURE in ("MaskDINO", "TokenAdapterMaskDINO"):
        cfg.MODEL.META_ARCHITECTURE = "TokenAdapterMaskDINO"
        cfg.MODEL.BACKBONE.NAME = _BACKBONES.get(cfg.MODEL.BACKBONE.NAME, cfg.MODEL.BACKBONE.NAME)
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
    cfg.MODEL.PRECISION = cfg.MODEL.PRECISION.lower()
    require_choice(cfg, "MODEL.PRECISION", PRECISIONS)
    require_choice(cfg, "MODEL.OPS", OPS)
    spans_from_config(cfg)
    return cfg


def _settings(path: str | Path) -> list[tuple[str, Any]]:
    found = find_config(path)
    if found.is_dir():
        return folder_settings(found)
    return [
        pair
        for file, values in read_with_bases(found)
        for pair in flatten(translate_variant(values, file) if is_variant(values) else values)
    ]


def find_config(path: str | Path) -> Path:
    name = str(path).removeprefix("configs/").removesuffix(".yaml")
    own, packaged = Path(path).expanduser(), PACKAGE / "configs" / f"{name}.yaml"
    if own.exists() and not (own.is_dir() and packaged.is_file() and not (own / MANIFEST).exists()):
        return own
    if not packaged.is_file():
        raise InputError(f"no config file {path}, and no packaged config of that name")
    return packaged


def with_overrides(cfg: CfgNode, overrides: Mapping[str, Any]) -> CfgNode:
    changed = cfg.clone()
    merge(changed, list(overrides.items()))
    return changed


def predicted_tasks(cfg: CfgNode) -> list[str]:
    return architecture(cfg).tasks(cfg)


def _add_missing(node: CfgNode, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Mapping):
            _add_missing(node.setdefault(key, CfgNode()), value)
        else:
            node.setdefault(key, value)
