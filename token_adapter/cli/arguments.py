"""Arguments that several commands take."""

from __future__ import annotations

import argparse


def add_config_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--config-file",
        "--config",
        default=default,
        required=default is None,
        metavar="YAML",
        help="a config file, or the name of a packaged one"
        + (f" (default: {default})" if default else ""),
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def positive_int(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def image_size(text: str) -> tuple[int, int]:
    """Read `1152` or `800x1216` as a height and a width."""
    height, _, width = text.lower().partition("x")
    return positive_int(height), positive_int(width or height)
