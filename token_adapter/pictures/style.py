"""The colours and the font of every picture."""

from __future__ import annotations

import colorsys
import functools

import numpy as np
from matplotlib.font_manager import findfont
from numpy.typing import NDArray
from PIL import ImageFont

_GOLDEN = 0.618034  # steps of this share of the colour wheel keep neighbouring numbers apart


def colour(number: int) -> NDArray[np.uint8]:
    shade = colorsys.hsv_to_rgb(
        number * _GOLDEN % 1, 0.9 - 0.15 * (number % 3), 1 - 0.2 * (number % 2)
    )
    return (255 * np.array(shade)).astype(np.uint8)


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont("DejaVu Sans"), size)
