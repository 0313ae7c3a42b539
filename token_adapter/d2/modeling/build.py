"""Building the model that a config describes."""

from __future__ import annotations

import logging
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, build_model
from torch import Tensor, nn

from token_adapter.blocks.modules import SwinBlock
from token_adapter.d2.checkpoint.files import (
    CLASSES_KEY,
    RECORD_KEY,
    mapped_weights,
    read_checkpoint,
)
from token_adapter.d2.checkpoint.locating import locate
from token_adapter.d2.checkpoint.pretrained import (
    check_backbone_preprocessing,
    is_torchvision_resnet,
    official_backbone_names,
    read_backbone_weights,
)
from token_adapter.d2.checkpoint.weights import first_few, load_weights
from token_adapter.d2.config.overrides import require_choice, with_overrides
from token_adapter.d2.modeling.classes import ModelClasses, model_classes, untrained_classes
from token_adapter.d2.modeling.config import load_config
from token_adapter.d2.modeling.hook import attach
from token_adapter.d2.modeling.meta_arch import MetaArch, architecture
from token_adapter.d2.modeling.record import check_record
from token_adapter.errors import InputError
from token_adapter.hosts.versions import COMPILING_TORCH
from token_adapter.io.urls import hide_url
from token_adapter.ops import int8
from token_adapter.ops.backend import configure_ops, return_freed_memory
from token_adapter.ops.graphs import use_graphs
from token_adapter.ops.int8 import require_support
from token_adapter.ops.precision import compact
from token_adapter.patch.apply import check_calibration

logger = logging.getLogger(__name__)

_CLASS_LAYERS = re.compile("class_embed|label_enc|empty_weight")


def load_model(cfg: CfgNode | str | Path) -> MetaArch:
    """Return the model in eval mode, with checked weights and the adapter on.

    A name or a path is read by `load_config` first.
    """
    if isinstance(cfg, str | Path):
        cfg = load_config(cfg)
    if architecture(cfg).loads_own_weights:
        require_choice(cfg, "MODEL.BACKBONE.WEIGHTS", [""])
    classes = model_classes(cfg)
    model = _build(cfg, classes)
    if not architecture(cfg).loads_own_weights:
        path = locate(cfg.MODEL.WEIGHTS)
        contents = read_checkpoint(path)
        weights = _pretrained_backbone(model, cfg) | contents["model"]
        check_record(contents.get(RECORD_KEY, {}), cfg, weights, path)
        recorded = [category["name"] for category in contents.get(CLASSES_KEY, [])]
        if recorded != classes.names and sorted(recorded) == sorted(classes.names):
            raise InputError(f"{path} has the same classes in another order: remove MODEL.CLASSES")
        remap = partial(mapped_weights, path)
        load_weights(model, weights, str(path), cfg.MODEL.IGNORED_WEIGHTS, remap)
        del weights, contents  # folding a calibration needs memory of its own
    check_calibration(model)
    return model


def load_model_or_backbone(cfg: CfgNode) -> MetaArch:
    """Like `load_model`, but if only `MODEL.BACKBONE.WEIGHTS` is set the head stays random."""
    if cfg.MODEL.WEIGHTS or not cfg.MODEL.BACKBONE.WEIGHTS:
        return load_model(cfg)
    model = build_untrained(cfg)
    load_starting_weights(model, cfg)
    return model


def load_starting_weights(model: nn.Module, cfg: CfgNode) -> None:
    """Load what training starts from: a whole model, a backbone, or nothing.

    A checkpoint for other classes is accepted, and its class layers stay as initialised.
    """
    source = hide_url(cfg.MODEL.WEIGHTS or cfg.MODEL.BACKBONE.WEIGHTS)
    if not source:
        logger.warning("no weights are named, so training starts from random ones")
        return
    check_backbone_preprocessing(cfg)
    initial, weights = model.state_dict(), _pretrained_backbone(model, cfg)
    head = [key for key in initial if not key.startswith(_backbone_prefix(model))]
    stored = read_checkpoint(locate(source))["model"] if cfg.MODEL.WEIGHTS else {}
    if stored.keys() & head:
        weights |= stored
        fresh = [
            key
            for key in filter(_CLASS_LAYERS.search, head)
            if key in stored and stored[key].shape != initial[key].shape
        ]
        if fresh:
            logger.warning("%s has other classes; re-initialised %s", source, ", ".join(fresh))
        if absent := [key for key in head if "label_enc" in key and key not in stored]:
            logger.warning("%s lacks %s, which starts from random values", source, absent[0])
    else:
        weights |= _in_backbone(model, cfg, stored, source) if stored else {}
        fresh = head
    weights |= {key: initial[key] for key in fresh}
    load_weights(model, weights, source, cfg.MODEL.IGNORED_WEIGHTS)
    check_calibration(model)


def _pretrained_backbone(model: nn.Module, cfg: CfgNode) -> dict[str, Tensor]:
    source = hide_url(cfg.MODEL.BACKBONE.WEIGHTS)
    return _in_backbone(model, cfg, read_backbone_weights(source), source) if source else {}


def _backbone_prefix(model: nn.Module) -> str:
    return next(f"{name}." for name, part in model.named_modules() if part is model.backbone)


def _in_backbone(
    model: nn.Module, cfg: CfgNode, weights: dict[str, Tensor], source: str
) -> dict[str, Tensor]:
    """Name a classifier's tensors as the model names its backbone's."""
    prefix = _backbone_prefix(model)
    named = {prefix + key: tensor for key, tensor in official_backbone_names(weights).items()}
    if not named.keys() & model.state_dict().keys():
        raise InputError(
            f"no tensor of {source} is one of this model's ({first_few([*weights])}). "
            f"MODEL.BACKBONE.WEIGHTS takes those of a {type(model.backbone).__name__} here"
        )
    if is_torchvision_resnet(weights):  # no shape shows these
        require_choice(cfg, "MODEL.RESNETS.STRIDE_IN_1X1", [False])
        require_choice(cfg, "INPUT.FORMAT", ["RGB"])
    return named


def build_untrained(cfg: CfgNode) -> MetaArch:
    """Return the model in eval mode, with random weights and the adapter on."""
    return _build(cfg, untrained_classes(cfg))


def _build(cfg: CfgNode, classes: ModelClasses) -> MetaArch:
    _check_device(cfg.MODEL.DEVICE)
    if cfg.MODEL.BACKBONE.NAME not in BACKBONE_REGISTRY:
        raise InputError(f"unknown MODEL.BACKBONE.NAME {cfg.MODEL.BACKBONE.NAME!r}")
    if cfg.MODEL.PRECISION == "int8":
        require_support(cfg.MODEL.DEVICE)
        if cfg.MODEL.COMPILE:
            raise InputError("int8 cannot be compiled: set MODEL.COMPILE to False")
    if cfg.MODEL.COMPILE and torch.__version__ < COMPILING_TORCH:
        raise InputError(f"MODEL.COMPILE needs torch {COMPILING_TORCH} or later")
    configure_torch(cfg)
    model = build_model(with_overrides(cfg, {"MODEL.CLASSES": classes.categories})).eval()
    model.classes = classes
    if not isinstance(model, MetaArch):  # ours attach the hook as they are built
        attach(model, cfg)
    use_graphs(model, cfg.MODEL.COMPILE, cfg.MODEL.CUDA_GRAPHS)
    return model


def configure_torch(cfg: CfgNode) -> ExitStack:
    """Set the keys that hold for the whole process: for good or, within `with`, for a while."""
    undo, cudnn = ExitStack(), torch.backends.cudnn
    undo.callback(configure_ops, configure_ops(cfg.MODEL.OPS))
    if cfg.CUDNN_BENCHMARK:
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
    if cfg.FLOAT32_PRECISION:
        require_choice(cfg, "FLOAT32_PRECISION", ["highest", "high", "medium"])
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision(cfg.FLOAT32_PRECISION)
        cudnn.allow_tf32 = cfg.FLOAT32_PRECISION != "highest"
    return undo


def free_memory(model: Any) -> MetaArch:
    """For a command that only runs its model: drop the weights that a lower precision replaced."""
    compact(model, [part for part in model.modules() if isinstance(part, SwinBlock)])
    if any(map(int8.is_compact, model.modules())):  # the head's large maps cannot use Swin's holes
        model.backbone.register_forward_hook(lambda *_: return_freed_memory())
    return model


def _check_device(name: str) -> None:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"MODEL.DEVICE must be cpu, cuda or cuda:N, got {name!r}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"MODEL.DEVICE is {name}, but torch finds no such GPU: set it to cpu")
