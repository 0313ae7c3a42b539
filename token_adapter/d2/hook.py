"""The hook that applies a config's reduction to any meta-architecture."""

from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.patching import Model, apply_spans, remove
from token_adapter.settings import Span


def spans_from_config(cfg: CfgNode) -> list[Span]:
    """Check `MODEL.TOKEN_ADAPTER`, and return the spans that hold at least one block."""
    settings = dict(cfg.MODEL.TOKEN_ADAPTER)
    more_spans = settings.pop("MORE_SPANS")
    first = Span().updated(settings)
    return [span for span in (first, *map(first.updated, more_spans)) if span.l_m]


def attach(model: Model, cfg: CfgNode) -> Model:
    """Reduce `model` in place as `MODEL.TOKEN_ADAPTER` says, replacing any earlier setting."""
    spans = spans_from_config(cfg)
    return apply_spans(model, spans) if spans else remove(model)


def describe_reduction(cfg: CfgNode) -> str:
    return "; ".join(map(str, spans_from_config(cfg))) or "unreduced"


def without_reduction(cfg: CfgNode) -> CfgNode:
    unreduced = cfg.clone()
    unreduced.MODEL.TOKEN_ADAPTER.update(L_M=0, MORE_SPANS=[])
    return unreduced
