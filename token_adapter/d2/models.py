"""Building the model that a config describes."""

from __future__ import annotations

import logging
import re

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, build_model
from torch import Tensor, nn

from token_adapter.compiling import compile_backbone
from token_adapter.d2.checkpoints.files import locate, read_checkpoint
from token_adapter.d2.checkpoints.pretrained import official_backbone_names, read_backbone_weights
from token_adapter.d2.checkpoints.weights import load_weights
from token_adapter.errors import InputError
from token_adapter.modeling.hook import attach
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.ops.backend import configure_ops

logger = logging.getLogger(__name__)


def load_model(cfg: CfgNode) -> MetaArch:
    """Return the model in eval mode, with checked weights and the adapter on."""
    model = build_untrained(cfg)
    path = locate(cfg.MODEL.WEIGHTS)
    load_weights(model, _pretrained_backbone(cfg) | read_checkpoint(path)["model"], str(path))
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
    weights, source = _pretrained_backbone(cfg), cfg.MODEL.WEIGHTS or cfg.MODEL.BACKBONE.WEIGHTS
    if cfg.MODEL.WEIGHTS:
        stored = read_checkpoint(locate(cfg.MODEL.WEIGHTS))["model"]
        weights |= stored if _has_head(stored) else _in_backbone(official_backbone_names(stored))
    if not weights:
        logger.warning("no weights are named, so training starts from random ones")
        return
    own = model.state_dict()
    if _has_head(weights):
        classes = [key for key in own if re.search("class_embed|label_enc|empty_weight", key)]
        fresh = [key for key in classes if key in weights and weights[key].shape != own[key].shape]
        if fresh:
            logger.warning("%s has other classes; re-initialised %s", source, ", ".join(fresh))
    else:
        fresh = [key for key in own if not key.startswith("backbone.")]
    load_weights(model, weights | {key: own[key] for key in fresh}, source)


def _pretrained_backbone(cfg: CfgNode) -> dict[str, Tensor]:
    source = cfg.MODEL.BACKBONE.WEIGHTS
    return _in_backbone(read_backbone_weights(source)) if source else {}


def _in_backbone(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"backbone.{key}": tensor for key, tensor in weights.items()}


def _has_head(weights: dict[str, Tensor]) -> bool:
    return any(key.startswith("sem_seg_head.") for key in weights)


def build_untrained(cfg: CfgNode) -> MetaArch:
    """Return the model in eval mode, with random weights and the adapter on."""
    _check_device(cfg.MODEL.DEVICE)
    if cfg.MODEL.META_ARCHITECTURE not in META_ARCH_REGISTRY:
        raise InputError(f"unknown MODEL.META_ARCHITECTURE {cfg.MODEL.META_ARCHITECTURE!r}")
    if cfg.MODEL.BACKBONE.NAME not in BACKBONE_REGISTRY:
        raise InputError(f"unknown MODEL.BACKBONE.NAME {cfg.MODEL.BACKBONE.NAME!r}")
    configure_ops(cfg.MODEL.OPS)
    model = attach(build_model(cfg), cfg).eval()
    if cfg.MODEL.COMPILE:
        compile_backbone(model.backbone)
    return model


def _check_device(name: str) -> None:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"MODEL.DEVICE must be cpu, cuda or cuda:N, got {name!r}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"MODEL.DEVICE is {name}, but torch finds no such GPU: set it to cpu")
