"""The hook that applies a config's reduction to any meta-architecture."""

from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.patching import Model, apply_spans
from token_adapter.settings import Span, check_ratio


def spans_from_config(cfg: CfgNode) -> list[Span]:
    """Check `MODEL.TOKEN_ADAPTER`, and return the spans that hold at least one block."""
    settings = dict(cfg.MODEL.TOKEN_ADAPTER)
    more_spans = settings.pop("MORE_SPANS")
    check_ratio("ENCODER_R", settings.pop("ENCODER_R"))
    first = Span().updated(settings)
    return [span for span in (first, *map(first.updated, more_spans)) if span.l_m]


def attach(model: Model, cfg: CfgNode) -> Model:
    """Reduce `model` in place as `MODEL.TOKEN_ADAPTER` says, replacing any earlier setting."""
    encoder_r, every_block = (
        cfg.MODEL.TOKEN_ADAPTER.ENCODER_R,
        getattr(model, "borrows_blocks", False),
    )
    return apply_spans(model, spans_from_config(cfg), encoder_r, None, every_block)


def describe_reduction(cfg: CfgNode) -> str:
    parts, encoder_r = list(map(str, spans_from_config(cfg))), cfg.MODEL.TOKEN_ADAPTER.ENCODER_R
    return "; ".join(parts + [f"encoder r {encoder_r:g}"] * bool(encoder_r)) or "unreduced"


def without_reduction(cfg: CfgNode) -> CfgNode:
    unreduced = cfg.clone()
    unreduced.MODEL.TOKEN_ADAPTER.update(L_M=0, MORE_SPANS=[], ENCODER_R=0.0)
    return unreduced
