"""`tune`'s verdict, which a config carries for as long as it describes the model."""

from __future__ import annotations

import hashlib
import json

from detectron2.config import CfgNode
from torch import nn

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.io.digest import tensors_digest
from token_adapter.ops.precision import unrounded
from token_adapter.setting import Setting


def with_verdict(cfg: CfgNode, model: nn.Module, verdict: str) -> CfgNode:
    """Return a copy of `cfg` in which `verdict` is tied to its setting and to `model`'s weights."""
    tuned = {"VERDICT": verdict, "DIGEST": _digest(cfg, model) if verdict else ""}
    return with_overrides(cfg, {f"MODEL.TUNED.{key}": text for key, text in tuned.items()})


def valid_verdict(cfg: CfgNode, model: nn.Module) -> str:
    """Return the config's verdict, unless its setting, input size or weights have changed since."""
    tuned = cfg.MODEL.TUNED
    return tuned.VERDICT if tuned.VERDICT and _digest(cfg, model) == tuned.DIGEST else ""


def describe_verdict(cfg: CfgNode, model: nn.Module) -> str:
    if verdict := valid_verdict(cfg, model):
        return f"What `tune` said of this setting:\n{verdict}"
    if cfg.MODEL.TUNED.VERDICT:
        return "`tune`'s verdict is left out: it was of another setting, input size or weights."
    return "This setting has no verdict from `tune`."


def _digest(cfg: CfgNode, model: nn.Module) -> str:
    """Files record it, so it never changes."""
    with unrounded(model):
        weights = tensors_digest(model.state_dict())
    setting, size = Setting.from_config(cfg), (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    unnamed = [list(map(float, (*span.rp, span.eject_threshold))) for span in setting.spans]
    return hashlib.sha256(json.dumps([setting.name, unnamed, size, weights]).encode()).hexdigest()
