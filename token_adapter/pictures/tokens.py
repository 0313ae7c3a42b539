"""The panels that show which tokens were merged."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from token_adapter.inspection import TokenMap
from token_adapter.pictures.style import colour
from token_adapter.reduction.paper import NORMAL, REPRESENTATIVE, UNIQUE

KIND_COLOURS = {REPRESENTATIVE: (0, 114, 178), UNIQUE: (230, 159, 0), NORMAL: (245, 245, 245)}
KINDS_TITLE = "representative (blue), unique (orange), normal (white)"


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
