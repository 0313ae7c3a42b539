"""Progress bars, which in a log file become a few whole lines."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

FIRST_LINE, LONGEST_SILENCE = 30, 1800  # seconds; between these, each wait doubles the time so far


def progress(*args: Any, **options: Any) -> tqdm[Any]:
    """Take `tqdm`'s arguments. Off a terminal, work that ends within `FIRST_LINE` says nothing."""
    is_terminal = (options.get("file") or sys.stderr).isatty()
    return (tqdm if is_terminal else _Lines)(*args, **options)


class _Lines(tqdm):
    _due: float = FIRST_LINE

    @staticmethod
    def status_printer(file: Any) -> None:
        """Have no line to redraw, so that `close` has none to clear."""

    def clear(self, nolock: bool = False) -> None:
        pass

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        state = self.format_dict
        if state["n"] and state["elapsed"] >= self._due:
            self._due = state["elapsed"] + min(state["elapsed"], LONGEST_SILENCE)
            print(self.format_meter(**state | {"ncols": 0}), file=self.fp, flush=True)
