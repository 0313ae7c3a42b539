"""A model's checked config: its files and overrides, and what its checkpoint brings along."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from token_adapter.d2.checkpoint.files import RECORD_KEY, read_record
from token_adapter.d2.checkpoint.preprocessing import IMAGENET, read_preprocessing
from token_adapter.d2.checkpoint.pretrained import BACKBONE_KEY
from token_adapter.d2.checkpoint.repository import is_repository
from token_adapter.d2.config.loading import add_default_keys, find_config, read_layers
from token_adapter.d2.config.overrides import (
    flatten,
    merge,
    pair_up,
    refuse_span_without_blocks,
    refuse_unused_keys,
    require_choice,
)
from token_adapter.d2.data.metadata import is_lvis
from token_adapter.d2.data.own_data import register_config_datasets
from token_adapter.d2.modeling.meta_arch import architecture, own_architectures
from token_adapter.d2.modeling.record import BOX_TYPE, official_box_types
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE
from token_adapter.metrics.ap import MOST_FEDERATED
from token_adapter.ops.backend import OPS
from token_adapter.setting import Setting


def add_token_adapter_config(cfg: CfgNode) -> None:
    """Add the keys of Token Adapter and of its models. Keys that `cfg` has keep their values."""
    own_architectures()
    add_default_keys(cfg)


def load_config(
    path: str | Path, overrides: Sequence[Any] = (), *, is_final: bool = False
) -> CfgNode:
    """Read a config of this project or an official one, then `KEY, value, ...` overrides.

    `path` is a YAML or ONNX file, a model folder, or a packaged config's name. `is_final` says
    that the caller will add no span, so that a span's keys without its L_M are refused.
    """
    cfg = get_cfg()
    add_token_adapter_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [(file, _dotted_values(values, file)) for file, values in read_layers(path)]
    options = pair_up(overrides)
    _merge_files(cfg, layers)
    before = dict(flatten(cfg))
    merge(cfg, options)
    overridden = [key for key, value in flatten(cfg) if value != before[key]]
    _adopt(cfg)
    refuse_unused_keys(cfg, overridden)
    if is_final:
        written = [] if find_config(path).is_dir() else layers  # a folder omits L_M 0
        refuse_span_without_blocks(cfg, {*options}.union(*(values for _, values in written)))
    # A checkpoint's values replace those of packaged configs, but not the user's.
    user_keys = {*options}.union(*(values for file, values in layers if not _is_packaged(file)))
    with suppress(InputError):  # not every command needs the weights; loading them says it again
        defaults = _checkpoint_defaults(cfg, user_keys)
        merge(cfg, {key: value for key, value in defaults.items() if key not in user_keys})
    _check_normalisation(cfg)
    register_config_datasets(cfg)
    if "TEST.DETECTIONS_PER_IMAGE" not in user_keys and any(map(is_lvis, cfg.DATASETS.TEST[:1])):
        cfg.TEST.DETECTIONS_PER_IMAGE = MOST_FEDERATED
    require_choice(cfg, "INPUT.FORMAT", ["RGB", "BGR"])
    cfg.MODEL.PRECISION = Setting.from_config(cfg).precision
    require_choice(cfg, "MODEL.OPS", OPS)
    return cfg


def _dotted_values(values: Mapping[str, Any], file: Path) -> dict[str, Any]:
    for model_class in own_architectures():
        values = model_class.translate_config(values, file)
    dotted = dict(flatten(values))
    # A calibration is looked for beside its config first, so the two can move together.
    calibration = file.parent.resolve() / str(dotted.get("MODEL.CALIBRATION", ""))
    return dotted | {"MODEL.CALIBRATION": str(calibration)} if calibration.is_file() else dotted


def _is_packaged(file: Path) -> bool:
    return file.resolve().is_relative_to((PACKAGE / "configs").resolve())


def _adopt(cfg: CfgNode) -> None:
    for model_class in own_architectures():
        model_class.adopt_config(cfg)


def _merge_files(cfg: CfgNode, layers: Sequence[tuple[Path, Mapping[str, Any]]]) -> None:
    try:
        for file, values in layers:
            merge(cfg, values, file)
    except InputError as error:  # another model would explain all its unknown keys at once
        names = [values.get("MODEL.META_ARCHITECTURE") for _, values in layers]
        cfg.MODEL.META_ARCHITECTURE = str(next(filter(None, names[::-1]), "GeneralizedRCNN"))
        _adopt(cfg)
        if cfg.MODEL.META_ARCHITECTURE in META_ARCH_REGISTRY:
            raise
        raise InputError(
            f"{layers[-1][0]} is a config of another model, {cfg.MODEL.META_ARCHITECTURE}. We have "
            "MaskDINO, Segmenter, SAM and OWL-ViT. Any other with a Swin or a ViT can call "
            "token_adapter.d2.attach in its own code"
        ) from error


def _checkpoint_defaults(cfg: CfgNode, user_keys: Collection[str]) -> dict[str, Any]:
    """Return the keys that the user's weights decide. Packaged configs suit theirs already."""
    weights, backbone = cfg.MODEL.WEIGHTS, cfg.MODEL.BACKBONE.WEIGHTS
    if weights and "MODEL.WEIGHTS" in user_keys:
        if is_repository(weights):
            return getattr(architecture(cfg), "checkpoint_keys", lambda _: {})(cfg)
        record = read_record(Path(weights).expanduser()).get(RECORD_KEY, {})
        if (box_types := official_box_types(weights)) and not record:
            return {BOX_TYPE: box_types[0]}
        is_this_model = record.get("MODEL.META_ARCHITECTURE") == cfg.MODEL.META_ARCHITECTURE
        return {key: record[key] for key, _ in flatten(cfg) if is_this_model and key in record}
    if not weights and BACKBONE_KEY in user_keys and is_repository(backbone):
        preprocessing = read_preprocessing(backbone, BACKBONE_KEY, IMAGENET)
        if preprocessing.settings:
            normalisation = preprocessing.normalisation
            mean, std = IMAGENET if normalisation.is_close(IMAGENET) else normalisation
            return {"MODEL.PIXEL_MEAN": mean, "MODEL.PIXEL_STD": std, "INPUT.FORMAT": "RGB"}
    return {}


def _check_normalisation(cfg: CfgNode) -> None:
    for key in ("PIXEL_MEAN", "PIXEL_STD"):
        values = cfg.MODEL[key] = [float(value) for value in cfg.MODEL[key]]
        if len(values) != 3 or not all(map(math.isfinite, values)):
            raise InputError(f"MODEL.{key} needs three numbers, one a channel: got {values}")
    if min(std := cfg.MODEL.PIXEL_STD) < 1:
        raise InputError(f"MODEL.PIXEL_STD is for values from 0 to 255, not 0 to 1: got {std}")
