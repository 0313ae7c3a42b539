"""What the commands print, and what goes to the log instead."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from token_adapter.errors import InputError

_METRICS = {
    "box AP": ("bbox", "AP"),
    "mask AP": ("segm", "AP"),
    "PQ": ("panoptic_seg", "PQ"),
    "mIoU": ("sem_seg", "mIoU"),
}


@contextmanager
def short_errors() -> Iterator[None]:
    """End with one line and a non-zero status on faults that are not the program's."""
    try:
        yield
    except (InputError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Send the libraries' logs to a file. Only this package's warnings reach the terminal too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file, terminal = logging.FileHandler(path, encoding="utf-8"), logging.StreamHandler()
    file.setFormatter(logging.Formatter("[%(asctime)s %(name)s %(levelname)s] %(message)s"))
    terminal.setFormatter(logging.Formatter("warning: %(message)s"))
    terminal.setLevel(logging.WARNING)
    routes: list[tuple[str, logging.Handler]] = [("token_adapter", terminal)]
    routes += [(name, file) for name in ("token_adapter", "detectron2", "fvcore", "py.warnings")]
    for name, handler in routes:
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        for name, handler in routes:
            logging.getLogger(name).removeHandler(handler)
        file.close()


def headline_metrics(results: Mapping[str, Any]) -> dict[str, float]:
    return {name: results[task][key] for name, (task, key) in _METRICS.items() if task in results}


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    from tabulate import tabulate  # not a dependency of the library itself

    return tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f", missingval="-")


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    print(f"\n{format_table(rows)}\n")
