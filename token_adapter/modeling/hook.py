"""The hook that applies a config's reduction to any meta-architecture."""

from __future__ import annotations

import functools
from pathlib import Path

from detectron2.config import CfgNode
from torch import nn

from token_adapter.errors import InputError
from token_adapter.hosts.calibration import Calibration, load_calibration, locate_calibration
from token_adapter.hosts.discovery import find_backbone
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.ops.linear import PRECISIONS, set_precision
from token_adapter.patching import Model, apply_spans
from token_adapter.reduction.table import METHODS
from token_adapter.settings import Span, check_ratio


def spans_from_config(cfg: CfgNode) -> list[Span]:
    """Check `MODEL.TOKEN_ADAPTER`, and return the spans that hold at least one block."""
    settings = dict(cfg.MODEL.TOKEN_ADAPTER)
    more_spans = settings.pop("MORE_SPANS")
    check_ratio("ENCODER_R", settings.pop("ENCODER_R"))
    first = Span().updated(settings)
    return [span for span in (first, *map(first.updated, more_spans)) if span.l_m]


def attach(model: Model, cfg: CfgNode, calibration: Calibration | None = None) -> Model:
    """Reduce `model` in place as `MODEL.TOKEN_ADAPTER` says, replacing any earlier setting.

    `calibration` stands in for `MODEL.CALIBRATION`. Our own models get their `MODEL.PRECISION`
    when they are built, and any other gets it here, in its backbone's blocks.
    """
    own, precision = cfg.MODEL.TOKEN_ADAPTER, str(cfg.MODEL.get("PRECISION", "fp32")).lower()
    if precision not in PRECISIONS:
        raise InputError(f"MODEL.PRECISION must be {' or '.join(PRECISIONS)}, got {precision!r}")
    if calibration is None and cfg.MODEL.get("CALIBRATION"):
        path = locate_calibration(cfg.MODEL.CALIBRATION).resolve()
        calibration = _read_calibration(path, path.stat().st_mtime_ns)
    narrows = precision != "fp32" and not isinstance(model, MetaArch)
    every_block = narrows or getattr(model, "borrows_blocks", False)
    spans, method = spans_from_config(cfg), own.METHOD.lower()
    apply_spans(model, spans, own.ENCODER_R, calibration, every_block, method)
    for stack in find_backbone(model).stages if narrows else []:
        set_precision(nn.ModuleList(stack), PRECISIONS[precision])
    return model


@functools.lru_cache(maxsize=4)
def _read_calibration(path: Path, modified: int) -> Calibration:
    return load_calibration(path)


def describe_reduction(cfg: CfgNode) -> str:
    own, parts = cfg.MODEL.TOKEN_ADAPTER, list(map(str, spans_from_config(cfg)))
    if own.ENCODER_R:
        method = own.METHOD.lower()
        parts.append(f"encoder r {own.ENCODER_R:g}" + f" by {method}" * METHODS[method].calibrated)
    return "; ".join(parts) or "unreduced"


def without_reduction(cfg: CfgNode) -> CfgNode:
    unreduced = cfg.clone()
    unreduced.MODEL.TOKEN_ADAPTER.update(L_M=0, MORE_SPANS=[], ENCODER_R=0.0)
    return unreduced
