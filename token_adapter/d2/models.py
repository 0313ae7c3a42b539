"""Building the model that a config describes."""

from __future__ import annotations

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, build_model
from torch import nn

from token_adapter.d2.checkpoint_files import locate, read_checkpoint
from token_adapter.d2.hook import attach
from token_adapter.d2.weights import load_weights
from token_adapter.errors import InputError


def load_model(cfg: CfgNode) -> nn.Module:
    """Return the model in eval mode, with checked weights and the adapter on."""
    model = build_untrained(cfg)
    path = locate(cfg.MODEL.WEIGHTS)
    load_weights(model, read_checkpoint(path)["model"], str(path))
    return model


def build_untrained(cfg: CfgNode) -> nn.Module:
    """Return the model in eval mode, with random weights and the adapter on."""
    _check_device(cfg.MODEL.DEVICE)
    if cfg.MODEL.META_ARCHITECTURE not in META_ARCH_REGISTRY:
        raise InputError(f"unknown MODEL.META_ARCHITECTURE {cfg.MODEL.META_ARCHITECTURE!r}")
    if cfg.MODEL.BACKBONE.NAME not in BACKBONE_REGISTRY:
        raise InputError(f"unknown MODEL.BACKBONE.NAME {cfg.MODEL.BACKBONE.NAME!r}")
    return attach(build_model(cfg), cfg).eval()


def _check_device(name: str) -> None:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"MODEL.DEVICE must be cpu, cuda or cuda:N, got {name!r}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"MODEL.DEVICE is {name}, but torch finds no such GPU: set it to cpu")
