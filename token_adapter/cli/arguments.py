"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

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


def load_command_config(
    args: argparse.Namespace, needs_photos: bool = True
) -> tuple[CfgNode, list[Path]]:
    """Return the config, and the photos or folders that stand among its overrides."""
    from token_adapter.d2 import load_config  # needs Detectron2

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
    return load_config(args.config_file, overrides), photos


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
