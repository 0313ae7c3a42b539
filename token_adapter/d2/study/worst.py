"""A sheet of the photos that a setting harmed most, each beside the unreduced model's result."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.study.examples import Example
from token_adapter.errors import Failure
from token_adapter.io.sheets import contact_sheet
from token_adapter.setting import UNREDUCED
from token_adapter.study.trial import Candidate

PANEL_SIDE, MOST_ROWS = 480, 8


def worst_sheet(
    unreduced: Candidate, picks: Sequence[tuple[Candidate, Example]], threshold: float
) -> Image.Image:
    """Run each pick again, and draw its objects from `threshold` on."""

    def panel(candidate: Candidate, example: Example) -> Image.Image:
        result, _ = candidate.timed(example)
        if isinstance(result, Failure):
            raise result.error
        if result.objects:
            result = result._replace(objects=result.objects.above(threshold))
        size = example.item["width"], example.item["height"]
        photo = np.asarray(Image.fromarray(example.photo).resize(size))
        return draw(result, photo, unreduced.model.classes.categories, PANEL_SIDE)

    return contact_sheet(
        [
            {
                f"{Path(example.record['file_name']).name}: {UNREDUCED}": panel(unreduced, example),
                candidate.name: panel(candidate, example),
            }
            for candidate, example in picks
        ]
    )
