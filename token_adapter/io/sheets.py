"""Panels side by side, such as those that show which tokens were merged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from token_adapter.errors import InputError
from token_adapter.io.lettering import lettering
from token_adapter.io.overlay import colour
from token_adapter.reduction.paper import NORMAL, REPRESENTATIVE, UNIQUE
from token_adapter.reduction.shrunk import TokenMap

GAP, TITLE_HEIGHT, TITLE_SIZE = 8, 24, 15
KIND_COLOURS = {REPRESENTATIVE: (0, 114, 178), UNIQUE: (230, 159, 0), NORMAL: (245, 245, 245)}
KINDS_TITLE = "representative (blue), unique (orange), normal (white)"


def contact_sheet(rows: Sequence[Mapping[str, Image.Image]]) -> Image.Image:
    """Lay out rows of titled panels."""
    step = GAP + max(
        max(panel.width, lettering(title, TITLE_SIZE).width)
        for row in rows
        for title, panel in row.items()
    )
    heights = [TITLE_HEIGHT + GAP + max(panel.height for panel in row.values()) for row in rows]
    sheet = Image.new("RGB", (GAP + step * max(map(len, rows)), sum(heights)), "white")
    top = 0
    for row, height in zip(rows, heights, strict=True):
        for column, (title, panel) in enumerate(row.items()):
            sheet.paste("black", (GAP + column * step, top + 4), lettering(title, TITLE_SIZE))
            sheet.paste(panel, (GAP + column * step, top + TITLE_HEIGHT))
        top += height
    return sheet


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"name a .png, .jpg or .webp file for the picture, not {path}")


def token_panels(
    photo: Image.Image, tokens: TokenMap, covered: tuple[float, float]
) -> dict[str, Image.Image]:
    """Draw at the size of `photo`, which covers these shares of the grid's height and width."""
    pixels, (height, width) = np.asarray(photo), tokens.groups.shape
    y = ((np.arange(photo.height) + 0.5) * covered[0] * height / photo.height).astype(int)
    x = ((np.arange(photo.width) + 0.5) * covered[1] * width / photo.width).astype(int)
    groups, kinds = (values.cpu().numpy()[y[:, None], x] for values in tokens)

    area = np.bincount(groups.flat).clip(min=1)
    means = np.stack([np.bincount(groups.flat, pixels[..., c].flat) / area for c in range(3)], 1)
    outlines = np.stack([colour(n) for n in np.random.RandomState(0).permutation(len(area))])
    is_edge = _edges(y)[:, None] | _edges(x)
    merged = np.where(is_edge[..., None], outlines[groups], means[groups])
    tint = np.array([KIND_COLOURS[kind] for kind in sorted(KIND_COLOURS)])[kinds]
    panels = {
        "groups": merged,
        "removed tokens taken out": np.where((kinds == NORMAL)[..., None], 255, merged),
        KINDS_TITLE: 0.35 * pixels + 0.65 * tint,
    }
    return {title: Image.fromarray(panel.astype(np.uint8)) for title, panel in panels.items()}


def _edges(cells: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Mark the first and last pixel of each cell, unless cells are too small to be outlined."""
    first, last = np.diff(cells, prepend=-1) > 0, np.diff(cells, append=cells[-1] + 1) > 0
    return (first | last) & (len(cells) >= 6 * (cells[-1] + 1))
