"""What a search tries: a coarse grid first, then the neighbours of what did best."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from token_adapter.blocks.modules import StopsEarly
from token_adapter.hosts.discovery import backbone_of, encoder_layers, has_foreign_parts
from token_adapter.reduction.methods import is_calibrated
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting
from token_adapter.study.variants import Variants

AXES = ("tokens", "encoder", "decoder", "precision", "size", "zoom")
SCALES = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4)
ENCODER_RATIOS = (0.3, 0.5, 0.65, 0.75)
DECODER_SHARES = (1 / 3, 1 / 2, 2 / 3)  # of its layers
# Shares of the stack that stay unreduced, and ratios. Spans end with the stack, which hurts least.
GRID = [(start, ratio) for start in (0, 1 / 4, 1 / 2, 2 / 3) for ratio in (0.3, 0.45, 0.6)]
GRID += [(5 / 6, 0.45), (1 / 2, 0.2), (0, 0.2)]
RATIO_STEP, LARGEST_RATIO, SCALE_STEP = 0.06, 0.85, 0.07
# A calibrated method picks the tokens that matter, so it can drop more of the others.
BLOCKS_PER_SELECTION, CALIBRATED_SHARE = 2.4, 0.55


class SearchSpace:
    """Spans are searched in `stage`. An empty list of `methods`, and so on, leaves an axis out."""

    def __init__(
        self, variants: Variants, stage: int, axes: Collection[str], methods: Sequence[str]
    ) -> None:
        model, self.variants = variants.model, variants
        self.base, self.stage, backbone = variants.base, stage, backbone_of(model)
        self.stages = backbone.stages if backbone else []  # a ResNet has no tokens
        # The same model on our exact operations.
        self.exact = replace(self.base, every_block=has_foreign_parts(model))
        self.depth = len(backbone.stack(stage)) if backbone else 0
        self.methods = list(methods) if "tokens" in axes and backbone else []
        shares = SCALES if "size" in axes and variants.resize else ()
        self.scales = [round(self.base.scale * share, 4) for share in shares]
        can_zoom = "zoom" in axes and hasattr(model, "set_zoom")
        self.zooms = [True, False] if can_zoom else [self.base.zoom]
        self.encoder_ratios = ENCODER_RATIOS if "encoder" in axes and encoder_layers(model) else ()
        depths = [module.depth for module in model.modules() if isinstance(module, StopsEarly)]
        counts = {math.ceil(share * depth) % depth for share in DECODER_SHARES for depth in depths}
        self.decoder_layers = sorted(counts - {0}) if "decoder" in axes else []
        self.precisions = variants.other_precisions() if "precision" in axes else []

    def smaller_inputs(self, base: Setting) -> list[Setting]:
        """Return the sizes, largest first: zoomed where that is possible, and then as they are."""
        return [replace(base, scale=s, zoom=zoom) for zoom in self.zooms for s in self.scales]

    def grid(self, base: Setting, share: float = 1.0) -> list[Setting]:
        """Return about `share` of the grid for each method."""
        count = max(2, round(share * len(GRID)))
        points = [GRID[(7 + 4 * index) % len(GRID)] for index in range(count)]  # evenly thinned
        spans = (
            self._span(method, min(round(start * self.depth), self.depth - 1), ratio)
            for method in self.methods
            for start, ratio in points
        )
        settings = [replace(base, spans=(span,)) for span in dict.fromkeys(spans)]
        settings += [replace(base, encoder_r=ratio) for ratio in self.encoder_ratios]
        return self.covered(settings + [replace(base, dec_layers=n) for n in self.decoder_layers])

    def _span(self, method: str, l_b: int, ratio: float) -> Span:
        l_m = self.depth - l_b
        selections = 1
        if is_calibrated(method):
            selections = max(1, round(l_m / BLOCKS_PER_SELECTION))
            ratio = round(1 - (1 - ratio) * CALIBRATED_SHARE, 2)
        return Span(method, self.stage, l_b, l_m, (ratio, ratio), selections=selections)

    def near(self, setting: Setting) -> list[Setting]:
        """Change one thing at a time, or trade the span's length against its ratio."""
        near = [replace(setting, encoder_r=ratio) for ratio in (*self.encoder_ratios, 0.0)]
        near += [replace(setting, dec_layers=count) for count in (0, *self.decoder_layers)]
        near += [replace(setting, zoom=zoom) for zoom in self.zooms if setting.scale < 1]
        for step in (-SCALE_STEP, SCALE_STEP) if self.scales else ():
            scale = round(min(self.base.scale, max(self.scales[-1], setting.scale + step)), 4)
            near.append(replace(setting, scale=scale))
        if setting.spans and self.methods:
            first, *others = setting.spans
            near += [replace(setting, spans=(span, *others)) for span in self._near_span(first)]
            near += [replace(setting, spans=(first, span)) for span in self._in_next_stage(first)]
        else:
            late = (self._span(name, 2 * self.depth // 3, 0.45) for name in self.methods)
            near += [replace(setting, spans=(span,)) for span in late]
        return self.covered(other for other in dict.fromkeys(near) if other != setting)

    def covered(self, settings: Iterable[Setting]) -> list[Setting]:
        """Leave out those for which there is no calibration, or only a trimmed one."""
        calibration = self.variants.calibration
        return [
            setting
            for setting in settings
            if not setting.needs_calibration or (calibration and calibration.covers(setting))
        ]

    def _near_span(self, span: Span) -> Iterator[Span]:
        stride, end = max(1, self.depth // 12), span.end
        for later, more in ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (-1, 1)):
            l_b = span.l_b + later * stride
            rows, columns = (round(ratio + more * RATIO_STEP, 2) for ratio in span.r)
            if 0 <= l_b < end and min(rows, columns) > 0 and max(rows, columns) <= LARGEST_RATIO:
                selections = min(span.selections, end - l_b)
                yield replace(
                    span, l_b=l_b, l_m=end - l_b, r=(rows, columns), selections=selections
                )
        if span.l_m > 1 and not is_calibrated(span.method):  # a last block may repair some
            yield replace(span, l_m=span.l_m - 1)
        if is_calibrated(span.method):
            counts = {max(1, span.selections - 1), min(span.l_m, span.selections + 1), span.l_m}
            yield from (replace(span, selections=count) for count in sorted(counts))
        else:
            yield replace(span, restore="plain" if span.restore == "fitted" else "fitted")

    def _in_next_stage(self, span: Span) -> Iterator[Span]:
        if span.stage < len(self.stages):
            uncalibrated = [name for name in self.methods if not is_calibrated(name)]
            for method in [span.method] if span.method in uncalibrated else uncalibrated[:1]:
                yield Span(method, span.stage + 1, 0, len(self.stages[span.stage]))
