"""What the commands print, and what goes to the log instead."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from token_adapter.errors import InputError
from token_adapter.io.photos import MAX_PIXELS
from token_adapter.io.urls import hide_secrets


@contextmanager
def short_errors() -> Iterator[None]:
    """Run a command. It ends with one line and a non-zero status on faults that are the user's."""
    # A command owns its process, so it may lift Pillow's limit, which is below cameras' photos.
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        yield
    except (InputError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        sys.exit(hide_secrets(f"error: {error}"))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Stop on a full disk, where `logging` would print a traceback and go on."""
        error = sys.exc_info()[1]
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, self.baseFilename) from error
        super().handleError(record)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Send the libraries' logs to a file. Only this package's warnings reach the terminal too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file, terminal = (
        _LogFile(path, encoding="utf-8", errors="backslashreplace"),
        logging.StreamHandler(),
    )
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
        with suppress(OSError):  # each record was flushed, so this error has been raised already
            file.close()


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    from tabulate import tabulate  # not a dependency of the library itself

    cells = [{_as_text(key): _as_text(value) for key, value in row.items()} for row in rows]
    columns = list(dict.fromkeys(key for row in cells for key in row))
    texts = [i for i, key in enumerate(columns) if any(isinstance(r.get(key), str) for r in cells)]
    return tabulate(cells, "keys", "github", ".2f", missingval="-", disable_numparse=texts)


def _as_text(value: Any) -> Any:
    """Escape what would end a Markdown cell or row, or start a tag or a link."""
    if not isinstance(value, str):
        return value
    return re.sub(r"\\(?=[\\|<])|[|<]|(?<=\])\(", r"\\\g<0>", " ".join(value.splitlines()))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    print(f"\n{format_table(rows)}\n")
