"""The one way in which a benchmark saves its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from token_adapter.cli.console import print_table
from token_adapter.measure.environment import describe_environment
from token_adapter.study.reports import format_csv

RESULTS = Path(__file__).parent / "results"


def save_results(name: str, rows: Sequence[Mapping[str, Any]], device: str = "cpu") -> None:
    """Print `rows`, and replace `results/NAME.csv` with them and with what they ran on."""
    environment = describe_environment(device)
    machine = {"processor": environment["hardware"], "torch": environment["torch"]}
    RESULTS.mkdir(exist_ok=True)
    text = format_csv([{**row, **machine} for row in rows])
    (RESULTS / f"{name}.csv").write_text(text, encoding="utf-8")
    print_table(rows)
