"""One point of a search: what is reduced, in which precision, at which input size."""

from __future__ import annotations

from dataclasses import dataclass

from token_adapter.reduction.table import METHODS
from token_adapter.settings import Span
from token_adapter.study.plot import SMALLER_INPUT, UNREDUCED


@dataclass(frozen=True)
class Choice:
    spans: tuple[Span, ...] = ()
    encoder_r: float = 0.0
    precision: str = ""  # the model's own
    scale: float = 1.0  # of the input's sides

    @property
    def name(self) -> str:
        parts = [*map(str, self.spans), f"encoder r {self.encoder_r:g}" * bool(self.encoder_r)]
        parts += [f"input x {self.scale:g}" * (self.scale != 1), self.precision]
        return "; ".join(filter(None, parts)) or UNREDUCED

    @property
    def family(self) -> str:
        parts = [span.method for span in self.spans[:1]] + ["encoder"] * bool(self.encoder_r)
        parts += [SMALLER_INPUT] * (self.scale != 1) + [self.precision]
        return " + ".join(filter(None, parts)) or UNREDUCED

    @property
    def encoder_method(self) -> str:
        """As in a config, the encoder follows the first span's method."""
        return self.spans[0].method if self.spans else "adaptive"

    @property
    def reduces(self) -> bool:
        return bool(self.spans or self.encoder_r)

    @property
    def needs_calibration(self) -> bool:
        return any(METHODS[span.method].calibrated for span in self.spans)
