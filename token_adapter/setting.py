"""All that we change in a model, to and from a config and JSON. `patch/apply.py` applies it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any

from token_adapter.errors import InputError
from token_adapter.ops.precision import PRECISIONS
from token_adapter.reduction.methods import is_calibrated
from token_adapter.reduction.span import Span, check_ratio

UNREDUCED, SMALLER_INPUT = "unreduced", "smaller input"
SECTION = "MODEL.TOKEN_ADAPTER"
# The fields that a config keeps outside `SECTION`. Another one needs only its line here.
CONFIG_KEYS = {
    "precision": "MODEL.PRECISION",
    "scale": "INPUT.SCALE_TEST",
    "zoom": "INPUT.ZOOM",
    "dec_layers": "MODEL.MaskDINO.TEST.DEC_LAYERS",
}


@dataclass(frozen=True)
class Setting:
    spans: tuple[Span, ...] = ()
    encoder_r: float = 0.0  # share of the finest queries that a deformable encoder does without
    precision: str = "fp32"  # which leaves the weights as they are
    scale: float = 1.0  # of the input's sides
    encoder_method: str = ""  # only where the encoder does not follow the first span
    every_block: bool = False  # another library's unreduced parts run on our operations too
    dec_layers: int = 0  # MaskDINO's prediction is read after so many decoder layers; 0 is all
    zoom: bool = False  # the input keeps the rows and columns that its prompts need

    def __post_init__(self) -> None:
        check_ratio("ENCODER_R", self.encoder_r)
        object.__setattr__(self, "precision", str(self.precision).lower())
        if self.precision not in PRECISIONS:
            known = " or ".join(PRECISIONS)
            raise InputError(f"MODEL.PRECISION must be {known}, got {self.precision!r}")
        if not 0 < self.scale <= 1:
            raise InputError(f"the input's scale must be above 0 and at most 1, got {self.scale}")
        if self.dec_layers < 0:
            raise InputError(f"TEST.DEC_LAYERS must be 0 (all) or more, got {self.dec_layers}")
        for span in self.spans:
            is_calibrated(span.method)
        object.__setattr__(self, "spans", tuple(span for span in self.spans if span.l_m))
        follows = bool(self.spans) and is_calibrated(self.spans[0].method)
        if not self.encoder_r or self.stops_queries == follows:
            object.__setattr__(self, "encoder_method", "")

    @property
    def reduces(self) -> bool:
        return bool(self.spans or self.encoder_r or self.dec_layers)

    @property
    def stops_queries(self) -> bool:
        """Whether the encoder stops its queries, as `focus` does, and does not merge them."""
        method = self.encoder_method or next((span.method for span in self.spans), "")
        return bool(self.encoder_r and method) and is_calibrated(method)

    @property
    def calibrated_spans(self) -> list[Span]:
        return [span for span in self.spans if is_calibrated(span.method)]

    @property
    def needs_calibration(self) -> bool:
        return bool(self.calibrated_spans) or self.stops_queries

    def unreduced(self) -> Setting:
        """Return the same precision and input, with all the tokens and layers."""
        return replace(self, spans=(), encoder_r=0.0, dec_layers=0)

    @property
    def name(self) -> str:
        return self.name_beside(Setting())

    @property
    def reduction(self) -> str:
        return self.name_beside(self.unreduced())

    def name_beside(self, base: Setting) -> str:
        """Name the reduction, and what else differs from `base`."""
        parts = [str(span) for span in self.spans]
        if self.encoder_r:
            parts.append(f"encoder r {self.encoder_r:g}{' by focus' if self.stops_queries else ''}")
        if self.dec_layers:
            parts.append(f"decoder layer {self.dec_layers}")
        if self.scale != base.scale:
            parts.append(f"input x {self.scale:g}")
        if self.zoom != base.zoom:
            parts.append("zoomed" if self.zoom else "not zoomed")
        if self.precision != base.precision:
            parts.append(self.precision)
        if not parts and self.every_block and not base.every_block:
            return "our operations"
        return "; ".join(parts) or UNREDUCED

    def family_beside(self, base: Setting) -> str:
        """Like `name_beside`, without the numbers: a series of a plot."""
        parts = [span.method for span in self.spans[:1]]
        if self.encoder_r:
            parts.append("encoder")
        if self.dec_layers:
            parts.append("decoder")
        if self.zoom != base.zoom:
            parts.append("zoom" if self.zoom else "no zoom")
        elif self.scale != base.scale:
            parts.append(SMALLER_INPUT)
        if self.precision != base.precision:
            parts.append(self.precision)
        return " + ".join(parts) or UNREDUCED

    def with_keys(self, keys: Mapping[str, Any]) -> Setting:
        """Return the reduction that `keys` describe, as `apply` or `SECTION` spells them.

        They may name any of `CONFIG_KEYS`, such as a `precision`. Otherwise those stay.
        """
        keys = {key.lower(): value for key, value in keys.items()}
        others = {name: keys.pop(name) for name in CONFIG_KEYS if name in keys}
        more, encoder_r = keys.pop("more_spans", ()), keys.pop("encoder_r", 0.0)
        first = Span().updated(keys)
        spans = first, *map(first.updated, more)
        return replace(
            self, spans=spans, encoder_r=encoder_r, encoder_method=first.method, **others
        )

    @classmethod
    def from_config(cls, cfg: Any) -> Setting:
        others = {name: attrgetter(key)(cfg) for name, key in CONFIG_KEYS.items()}
        return cls().with_keys({**attrgetter(SECTION)(cfg), **others})

    def to_config(self) -> dict[str, Any]:
        """Return the dotted keys, and their values, from which `from_config` makes this."""
        spans = list(self.spans)
        if self.encoder_method:  # a config's encoder follows METHOD, even that of no blocks
            spans.insert(0, Span(self.encoder_method))
        first, *more = [span.as_keys() for span in spans] or [{"METHOD": "paper", "L_M": 0}]
        section = {**first, "MORE_SPANS": more, "ENCODER_R": self.encoder_r}
        others = {key: getattr(self, name) for name, key in CONFIG_KEYS.items()}
        return {f"{SECTION}.{key}": value for key, value in section.items()} | others

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Setting:
        return cls(**{**values, "spans": tuple(Span(**span) for span in values["spans"])})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
