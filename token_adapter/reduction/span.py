"""Which blocks are reduced, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from token_adapter.errors import InputError

RESTORINGS = ("fitted", "plain")


@dataclass(frozen=True)
class Span:
    """A run of `l_m` blocks that work on fewer tokens, after `l_b` blocks of their stage."""

    method: str = "paper"
    stage: int = 3
    l_b: int = 0
    l_m: int = 0
    r: tuple[float, float] = (0.3, 0.3)  # share of the rows and of the columns removed
    rp: tuple[float, float] = (0.9, 1.0)  # share of the kept lines that are representative
    eject_threshold: float = 1.0
    restore: str = "fitted"  # how a group's change gets back to its tokens
    selections: int = 1  # how often a method that selects tokens does so, ever fewer

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", str(self.method).lower())
        object.__setattr__(self, "r", _pair("r", self.r))
        object.__setattr__(self, "rp", _pair("rp", self.rp))
        object.__setattr__(self, "restore", str(self.restore).lower())
        if self.restore not in RESTORINGS:
            raise InputError(f"RESTORE must be {' or '.join(RESTORINGS)}, got {self.restore!r}")
        if not _is_a(Integral, self.selections) or self.selections < 1:
            raise InputError(f"SELECTIONS must be a whole number above 0, got {self.selections!r}")
        if not _is_a(Integral, self.stage) or not 1 <= self.stage <= 4:
            raise InputError(f"STAGE must be 1, 2, 3 or 4, got {self.stage!r}")
        for name, count in (("L_B", self.l_b), ("L_M", self.l_m)):
            if not _is_a(Integral, count) or count < 0:
                raise InputError(f"{name} must be a whole number, 0 or more, got {count!r}")
        for axis, removed, representative in zip("HW", self.r, self.rp, strict=True):
            check_ratio(f"R_{axis}", removed)
            if not _is_a(Real, representative) or not 0 <= representative <= 1:
                raise InputError(f"RP_{axis} must be in [0, 1], got {representative!r}")
        if not _is_a(Real, self.eject_threshold) or not -1 <= self.eject_threshold <= 1:
            raise InputError(f"EJECT_THRESHOLD must be in [-1, 1], got {self.eject_threshold!r}")

    @property
    def end(self) -> int:
        """The first block after the span."""
        return self.l_b + self.l_m

    def __str__(self) -> str:
        text = f"{self.method}, stage {self.stage}, L_b {self.l_b}, L_m {self.l_m}"
        text += f", r {self.r[0]:g} x {self.r[1]:g}"
        if self.restore == "plain":
            text += ", plain"
        return f"{text}, {self.selections} selections" if self.selections > 1 else text

    def as_keys(self) -> dict[str, Any]:
        """Return the span as a config spells it."""
        keys = {name.upper(): value for name, value in asdict(self).items()}
        for name in ("R", "RP"):
            keys[f"{name}_H"], keys[f"{name}_W"] = keys.pop(name)
        return keys

    def updated(self, changes: Mapping[str, Any]) -> Span:
        """Return a copy with `changes`, spelt as in Python (`r`) or as in a config (`R_H`)."""
        if not isinstance(changes, Mapping):
            raise InputError(f"a span must look like {{STAGE: 2, L_B: 1, L_M: 1}}, got {changes!r}")
        values = {str(key).lower(): value for key, value in changes.items()}
        for name in ("r", "rp"):
            rows, columns = _pair(name, values.get(name, getattr(self, name)))
            values[name] = (values.pop(f"{name}_h", rows), values.pop(f"{name}_w", columns))
        unknown = values.keys() - {field.name for field in fields(self)}
        if unknown:
            raise InputError(f"a span has no setting {min(unknown).upper()}")
        return replace(self, **values)


def check_ratio(name: str, ratio: float) -> None:
    if not _is_a(Real, ratio) or not 0 <= ratio < 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {ratio!r}")


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _pair(name: str, value: Any) -> tuple[float, float]:
    if _is_a(Real, value):
        return value, value
    if isinstance(value, tuple | list) and len(value) == 2:
        return value[0], value[1]
    raise InputError(f"{name} must be a number or a (rows, columns) pair, got {value!r}")
