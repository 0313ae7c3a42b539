"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from token_adapter.errors import InputError

if TYPE_CHECKING:
    from detectron2.config import CfgNode

_CONFIG_KEY = re.compile(r"[A-Z][A-Z_]+(\.\w+)+|OUTPUT_DIR|SEED")


def add_config_arguments(
    parser: argparse.ArgumentParser,
    default: str | None = None,
    photos: bool = False,
    photos_help: str = "",
) -> None:
    parser.add_argument(
        "--config-file",
        "--config",
        default=default,
        required=default is None,
        metavar="YAML",
        help="a config file, the name of a packaged one, or a model folder"
        + (f" (default: {default})" if default else ""),
    )
    parser.set_defaults(takes_photos=photos)
    if photos:
        text = "; ".join(filter(None, ["photos or folders, then config overrides", photos_help]))
        parser.add_argument("opts", nargs="*", metavar="PHOTO ... KEY VALUE", help=text)
    else:
        add_override_arguments(parser)


def add_override_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


class Command(NamedTuple):
    cfg: CfgNode
    photos: list[Path]  # and folders of them
    overrides: list[str]
    inputs: list[Path]  # all the files that it reads, which it must not replace


def load_command(
    args: argparse.Namespace, needs_photos: bool = True, *, is_final: bool = False
) -> Command:
    """Read the config, and the photos or folders that stand among its overrides."""
    from token_adapter.d2.config.loading import input_files  # these need Detectron2
    from token_adapter.d2.modeling.config import load_config

    overrides, photos = [], []
    words = list(args.opts)
    while words:
        word = words.pop(0)
        if args.takes_photos and (Path(word).exists() or not _CONFIG_KEY.fullmatch(word)):
            photos.append(Path(word))
        else:
            overrides += [word, *words[:1]]
            del words[:1]
    if args.takes_photos and needs_photos and not photos:
        raise InputError("name at least one photo or folder")
    cfg = load_config(args.config_file, overrides, is_final=is_final)
    return Command(cfg, photos, overrides, [*input_files(args.config_file, cfg), *photos])


def add_photo_arguments(parser: argparse.ArgumentParser, usual_limit: str) -> None:
    """Add what `compare` and `tune` have in common."""
    add_config_arguments(parser, photos=True, photos_help="without any, DATASETS.TEST is scored")
    parser.add_argument(
        "--limit", type=positive_int, help=f"most images to use (default: {usual_limit})"
    )
    parser.add_argument(
        "--scope", choices=["model", "backbone"], default="model", help="what is timed"
    )
    parser.add_argument(
        "--threshold",
        type=share,
        help="the working threshold, from which objects count as lost or gained and, without "
        "labels, stand for them (default: the model's usual one)",
    )
    parser.add_argument(
        "--metric", help="the score that counts, such as 'box AP' (default: the model's main one)"
    )


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {text!r}")
    return float(text)


def positive_int(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def image_size(text: str) -> tuple[int, int]:
    """Read `1152` or `800x1216` as a height and a width."""
    height, _, width = text.lower().partition("x")
    return positive_int(height), positive_int(width or height)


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
