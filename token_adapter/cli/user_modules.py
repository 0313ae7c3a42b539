"""`--import`: a user's own code, which may register methods, datasets and models."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from token_adapter.errors import InputError


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or a .py file to import first; may be repeated",
    )


def import_user_modules(names: Iterable[str]) -> None:
    """A module is looked for in the working directory too, as `python -m` would."""
    for name in names:
        file = Path(name).expanduser().absolute() if name.endswith(".py") else None
        if file and not file.is_file():
            raise InputError(f"--import: no such file: {name}")
        folder = str(file.parent if file else Path.cwd())
        if folder not in sys.path:
            sys.path.insert(0, folder)
        module = import_module(file.stem if file else name)
        if file and not (module.__file__ and file.samefile(module.__file__)):
            raise InputError(f"--import: {file.stem} is another module; rename {name}")
