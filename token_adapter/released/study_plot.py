from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from token_adapter.study.plot import Point, plot_points


def plot_trade_off(points: Iterable[tuple[str, float, float]], quality: str, path: Path) -> None:
    """Draw (series, speed-up, quality) points."""
    plot_points([Point(series, "", (x,) * 3, (y,) * 3) for series, x, y in points], quality, [path])
