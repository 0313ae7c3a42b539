"""Writing a model folder: all that a model needs to run, and nothing of its training."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from torch import Tensor, nn

from token_adapter.calibration.file import Calibration, check_weights
from token_adapter.d2.checkpoint.files import RECORD_KEY
from token_adapter.d2.checkpoint.hub import copy_pretrained
from token_adapter.d2.config.loading import CONFIG, FORMAT, MANIFEST, read_manifest
from token_adapter.d2.config.overrides import flatten, with_overrides
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.config import add_token_adapter_config
from token_adapter.d2.modeling.hook import config_calibration, with_setting
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.d2.modeling.record import config_record
from token_adapter.d2.modeling.verdict import valid_verdict, with_verdict
from token_adapter.errors import InputError
from token_adapter.io.digest import file_digest, tensors_digest
from token_adapter.io.writing import Outputs, json_text, replacing, save_tensors
from token_adapter.ops.precision import unrounded
from token_adapter.setting import Setting

WEIGHTS, CALIBRATION = "weights.pth", "calibration.safetensors"
# Keys that belong to one machine or one run.
_LEFT_OUT = (
    "DATASETS.",
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "MODEL.BACKBONE.WEIGHTS",
    "MODEL.CALIBRATION",
    "MODEL.IGNORED_WEIGHTS",
    "TEST.MAX_IMAGES",
    "TEST.EXPECTED_RESULTS",
)


def save_model_folder(model: nn.Module, cfg: CfgNode, folder: str | Path) -> None:
    """Save the weights of `model`, with the classes, setting and calibration that `cfg` names.

    An earlier model folder there stays whole until the new one is.
    """
    write_model_folder(model, cfg, config_calibration(cfg), Path(folder))


def write_model_folder(
    model: nn.Module, cfg: CfgNode, calibration: Calibration | None, folder: Path
) -> None:
    check_model_folder(folder)
    with replacing(folder.resolve()) as scratch:
        scratch.mkdir()
        _fill(scratch, model, cfg, calibration)


def check_model_folder(folder: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a folder that holds anything but a model folder as we wrote it, or any of `inputs`."""
    if folder.is_file() or folder.resolve() == Path.cwd():
        raise InputError(f"a model folder cannot take the place of {folder}: name a new folder")
    recorded = {}
    if (folder / MANIFEST).exists():
        recorded = read_manifest(folder)["files"] | {MANIFEST: file_digest(folder / MANIFEST)}
    Outputs(folder, inputs, recorded).check(*_files(folder))


def _fill(folder: Path, model: nn.Module, cfg: CfgNode, calibration: Calibration | None) -> None:
    if architecture(cfg).is_sealed:
        raise InputError("an ONNX file is whole already: copy it")
    with unrounded(model):
        weights = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    parts = {}
    for key in architecture(cfg).pretrained_keys:
        parts[key] = key.rpartition(".")[2].lower()
        copy_pretrained(attrgetter(key)(cfg), folder / parts[key], key)
    if "MODEL.WEIGHTS" not in parts:
        parts["MODEL.WEIGHTS"] = WEIGHTS
        # Detectron2's own checkpointer reads this too.
        save_tensors({"model": weights, RECORD_KEY: config_record(cfg)}, folder / WEIGHTS)
    elif tensors_digest(weights) != tensors_digest(_as_loaded(cfg)):
        raise InputError("the weights differ from MODEL.WEIGHTS: save them with save_pretrained")
    if calibration is not None:
        check_weights(model, calibration)
        parts["MODEL.CALIBRATION"] = CALIBRATION
        (folder / CALIBRATION).write_bytes(calibration.to_bytes())
    cfg = with_verdict(cfg, model, valid_verdict(cfg, model))
    settings = _settings(cfg, (*_LEFT_OUT, *parts))
    (folder / CONFIG).write_text(yaml.safe_dump(settings, default_flow_style=None))
    files = {name: file_digest(path) for name, path in _files(folder).items()}
    (folder / MANIFEST).write_text(json_text({"format": FORMAT, "parts": parts, "files": files}))


def _as_loaded(cfg: CfgNode) -> dict[str, Tensor]:
    plain = with_overrides(with_setting(cfg, Setting()), {"MODEL.CALIBRATION": ""})
    return load_model(plain).state_dict()


def _settings(cfg: CfgNode, left_out: tuple[str, ...]) -> dict[str, Any]:
    """Return the values that are not defaults: Detectron2's versions differ in the other keys."""
    plain = get_cfg()
    add_token_adapter_config(plain)
    defaults, nested = dict(flatten(plain)), dict[str, Any]()
    for key, value in [*flatten(cfg), ("MODEL.CLASSES", model_classes(cfg).categories)]:
        if key in defaults and value != defaults[key] and not key.startswith(left_out):
            *parents, leaf = key.split(".")
            reduce(lambda node, name: node.setdefault(name, {}), parents, nested)[leaf] = value
    return json.loads(json.dumps(nested))  # plain lists and dicts


def _files(folder: Path) -> dict[str, Path]:
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}
