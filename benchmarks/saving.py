"""The one way in which a benchmark saves its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from token_adapter.cli.console import print_table
from token_adapter.io.spreadsheets import csv_bytes
from token_adapter.measure.environment import describe_environment

RESULTS = Path(__file__).parent / "results"


def save_results(name: str, rows: Sequence[Mapping[str, Any]], device: str = "cpu") -> None:
    """Print `rows`, and replace `results/NAME.csv` with them and with what they ran on."""
    environment = describe_environment(device)
    machine = {"processor": environment["hardware"], "torch": environment["torch"]}
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.csv").write_bytes(csv_bytes([{**row, **machine} for row in rows]))
    print_table(rows)
