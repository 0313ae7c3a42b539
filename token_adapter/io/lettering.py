"""Text in any script, from the fonts that are installed."""

from __future__ import annotations

import logging
import os
import unicodedata
import warnings
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import Image

from token_adapter.errors import InputError

FONT_VARIABLE = "TOKEN_ADAPTER_FONT"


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


def fonts_for(text: str) -> tuple[str, ...]:
    """Return font files that together have the letters of `text`. Warns if there are none."""
    letters = frozenset(one for one in text if unicodedata.category(one)[0] not in "CZ")
    named = os.environ.get(FONT_VARIABLE, "")
    first: tuple[str, ...] = (_checked(named),) if named else ()
    first += (str(font_manager.findfont("DejaVu Sans")),)
    for path in first:
        letters -= _among(letters, path)
    return first + _installed_for(letters)


@cache
def _checked(path: str) -> str:
    try:
        FT2Font(path)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{FONT_VARIABLE} must name a font file, got {path!r}") from error
    return path


def _among(letters: frozenset[str], path: str) -> set[str]:
    with suppress(OSError, RuntimeError):  # a font that FreeType cannot open or scale has none
        if letters and (font := FT2Font(path)).scalable:
            return {letter for letter in letters if font.get_char_index(ord(letter))}
    return set()


@cache
def _installed_for(letters: frozenset[str]) -> tuple[str, ...]:
    chosen = []
    for path in _installed() if letters else ():
        if found := _among(letters, path):
            chosen.append(path)
            letters -= found
    if letters:
        _warn(unicodedata.name(min(letters), "UNKNOWN").split()[0])
    return tuple(chosen)


@cache
def _installed() -> list[str]:
    """List plain faces first. Matplotlib's stored list would lack a font installed since."""

    def plainness(path: str) -> tuple[bool, bool, int, str]:
        name = Path(path).stem.lower()
        is_styled = any(style in name for style in ("bold", "italic", "light", "thin", "black"))
        return is_styled, "sans" not in name, len(name), path

    paths = font_manager.findSystemFonts()
    return sorted((path for path in paths if "lastresort" not in path.lower()), key=plainness)


@cache
def _warn(script: str) -> None:
    is_east_asian = script in ("CJK", "HANGUL", "HIRAGANA", "KATAKANA")
    font = "Noto Sans CJK" if is_east_asian else f"Noto Sans {script.title()}"
    if _warn.cache_info().currsize == 0:  # one line is enough
        logging.getLogger(__name__).warning(
            "no installed font has some letters of the names, so they are drawn as boxes: install "
            f"one such as {font}, or name its file in {FONT_VARIABLE}"
        )
