"""Unlabelled photos as the inputs of `compare` and `tune`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from token_adapter.cli.arguments import image_size, positive_int
from token_adapter.d2.data.coco_format import Record
from token_adapter.errors import InputError
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.photos import find_photos, read_photo


def add_photo_arguments(parser: argparse.ArgumentParser, limit: int | None) -> None:
    text = f"most images to use (default: {limit or 'all'})"
    parser.add_argument("--limit", type=positive_int, default=limit, help=text)
    parser.add_argument(
        "--size", type=image_size, help="HxW to stretch photos to; portraits get WxH"
    )
    parser.add_argument(
        "--scope", choices=["model", "backbone"], default="model", help="what is timed"
    )


class PhotoInputs:
    def __init__(
        self, sources: Sequence[Path], limit: int | None, size: tuple[int, int] | None
    ) -> None:
        self.paths, self.size = find_photos(sources)[:limit], size

    def items(self, model: MetaArch) -> Iterator[Record]:
        """Yield one input per photo. Bad files are reported and left out."""
        skipped = 0
        for path in tqdm(self.paths, unit="photo", leave=False):
            try:
                photo = read_photo(path)
            except InputError as error:
                tqdm.write(f"skipped: {error}", file=sys.stderr)
                skipped += 1
                continue
            item = model.prepare(photo)
            if self.size:
                size = self.size if photo.shape[0] > photo.shape[1] else self.size[::-1]
                pixels = np.array(Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR))
                item["image"] = torch.from_numpy(pixels).permute(2, 0, 1)
            # Predictions are compared at the input's size, however large the photo is.
            yield item | dict(zip(("height", "width"), item["image"].shape[1:], strict=True))
        if self.paths and skipped == len(self.paths):
            raise InputError("none of the photos can be read")
