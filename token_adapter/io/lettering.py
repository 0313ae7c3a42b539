"""Text in any script for which a common font is installed."""

from __future__ import annotations

import logging
import os
import unicodedata
import warnings
from functools import cache, lru_cache

import numpy as np
from matplotlib import font_manager
from PIL import Image

from token_adapter.errors import InputError

FONT_VARIABLE = "TOKEN_ADAPTER_FONT"
# Matplotlib brings the first. Then Linux's, one for each script, and those of macOS and Windows.
FAMILIES = "DejaVu Sans", "Noto Sans", "Arial Unicode MS", "Microsoft YaHei", "Nirmala UI"


@lru_cache(256)
def lettering(text: str, size: int) -> Image.Image:
    """Return one line as a mask, `size` pixels to the em, with a margin of one pixel.

    Matplotlib draws it: Pillow takes one font at a time, and often cannot join or reorder letters.
    """
    text = " ".join(text.split())
    font = font_manager.get_font(fonts_for(text))
    font.set_size(size, 72)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one per missing letter, which `fonts_for` has told
        font.set_text(text)
        font.draw_glyphs_to_bitmap()
    return Image.fromarray(np.pad(np.asarray(font.get_image()), 1))


def fonts_for(text: str) -> list[str]:
    """Return font files that together have the letters of `text`. Warns if there are none."""
    missing = {letter for letter in text if unicodedata.category(letter)[0] not in "CZ"}
    named, paths = os.environ.get(FONT_VARIABLE), list[str]()
    for path in [_checked(named), *_installed()] if named else _installed():
        font = font_manager.get_font(path)
        letters = {letter for letter in missing if font.get_char_index(ord(letter))}
        if letters or not paths:
            paths.append(path)
        if not (missing := missing - letters):
            return paths
    _warn_once()
    return paths


def _checked(path: str) -> str:
    try:
        font_manager.get_font(path)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{FONT_VARIABLE} must name a font file, got {path!r}") from error
    return path


@cache
def _installed() -> list[str]:
    fonts = font_manager.fontManager.ttflist
    regular = [font for font in fonts if font.style == "normal" and font.weight == 400]
    regular.sort(key=lambda font: (len(font.name), font.fname))
    return [font.fname for family in FAMILIES for font in regular if font.name.startswith(family)]


@cache
def _warn_once() -> None:
    logging.getLogger(__name__).warning(
        "some letters of the names are drawn as boxes: name a font that has them, such as a Noto "
        "Sans, in %s",
        FONT_VARIABLE,
    )
