"""The config keys that a checkpoint brings along: how its inputs are to be made."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.checkpoint.files import recorded_config
from token_adapter.d2.checkpoint.preprocessing import IMAGENET, read_preprocessing
from token_adapter.d2.checkpoint.pretrained import KEY as BACKBONE_KEY
from token_adapter.d2.checkpoint.repository import is_repository
from token_adapter.d2.config.overrides import merge
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError

_KEYS = "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "INPUT.FORMAT"


def take_checkpoints_keys(cfg: CfgNode, own: Collection[str]) -> None:
    """They replace packaged values, but not the user's `own` keys. Packaged weights bring none."""
    with suppress(InputError):  # not every command needs the weights; loading them says it again
        merge(cfg, [pair for pair in _brought(cfg, own).items() if pair[0] not in own])


def _brought(cfg: CfgNode, own: Collection[str]) -> dict[str, Any]:
    weights, backbone = cfg.MODEL.WEIGHTS, cfg.MODEL.BACKBONE.WEIGHTS
    if weights and "MODEL.WEIGHTS" in own:
        if is_repository(weights):
            return getattr(architecture(cfg), "checkpoint_keys", lambda _: {})(cfg)
        return {key: value for key, value in recorded_config(weights).items() if key in _KEYS}
    if not weights and BACKBONE_KEY in own and is_repository(backbone):
        found = read_preprocessing(backbone, BACKBONE_KEY, IMAGENET)
        values = IMAGENET if found.normalisation.is_close(IMAGENET) else found.normalisation
        return dict(zip(_KEYS, (*values, "RGB"), strict=True)) if found.settings else {}
    return {}
