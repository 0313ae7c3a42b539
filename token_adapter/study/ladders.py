"""Settings from the gentlest to the fastest, and what such settings cost on trained models."""

from __future__ import annotations

from typing import NamedTuple

from token_adapter.hosts.discovery import Backbone
from token_adapter.hosts.host import GLOBAL, MIXED, STAGED, Layout
from token_adapter.reduction.span import Span

HARSHER = (0.35, 0.4, 0.45, 0.5, 0.55, 0.6)


class Loss(NamedTuple):
    model: str
    score: str
    points: tuple[tuple[float, float], ...]  # speed-up over our unreduced, and the score's change


# From docs/performance.md.
LOSSES: dict[Layout, dict[str, Loss]] = {
    STAGED: {
        "adaptive": Loss("the sample MaskDINO", "mask AP", ((1.16, 0.4), (1.31, -3.3))),
        "focus": Loss("the sample MaskDINO", "mask AP", ((1.22, 0.1), (1.37, -3.2))),
    },
    GLOBAL: {
        "adaptive": Loss("OWL-ViT", "box AP", ((1.28, -16.6),)),
        "focus": Loss("OWL-ViT", "box AP", ((1.33, -2.0), (1.57, -6.7))),
    },
    MIXED: {"adaptive": Loss("SAM", "mean IoU", ((2.3, -1.4), (2.47, -1.8), (2.8, -2.7)))},
}


def ladder(backbone: Backbone, calibrated: bool) -> list[Span]:
    layout, stage = backbone.host.layout, main_stage(backbone)
    depth = len(backbone.stack(stage))

    def last(count: int, method: str, r: float, selections: int = 1) -> Span:
        return Span(method, stage, depth - count, count, (r, r), selections=selections)

    counts = range(1, depth + 1)
    if layout is MIXED:  # SAM's prompts may fall anywhere, and it minds harsh ratios most
        return [last(depth, "adaptive", r) for r in (0.1, 0.15, 0.2, 0.25, 0.3, *HARSHER)]
    if calibrated and layout is GLOBAL:
        return [last(count, "focus", 0.72, max(1, count // 2)) for count in counts]
    method = "focus" if calibrated else "adaptive"
    return [last(n, method, 0.3) for n in counts] + [last(depth, method, r) for r in HARSHER]


def main_stage(backbone: Backbone) -> int:
    return min(3, len(backbone.stages))


def nearest_loss(layout: Layout, method: str, speedup: float) -> str:
    loss = LOSSES[layout][method]
    measured, change = min(loss.points, key=lambda point: abs(point[0] - speedup))
    return f"on {loss.model}, {method} changed {loss.score} by {change:+.1f} at {measured:g}x"
