"""Unlabelled photos as the inputs of `compare` and `tune`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from token_adapter.cli.arguments import image_size, positive_int, share
from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.study.sources import Source, photo_source
from token_adapter.errors import InputError
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.photos import find_photos, read_photo


def add_photo_arguments(
    parser: argparse.ArgumentParser, limit: int | None, usual: str = "all"
) -> None:
    text = f"most images to use (default: {limit or usual})"
    parser.add_argument("--limit", type=positive_int, default=limit, help=text)
    parser.add_argument(
        "--size", type=image_size, help="HxW to stretch photos to; portraits get WxH"
    )
    parser.add_argument(
        "--scope", choices=["model", "backbone"], default="model", help="what is timed"
    )
    parser.add_argument(
        "--threshold",
        type=share,
        help="without labels, the unreduced model's objects from this score on stand for them "
        "(default: the model's usual one)",
    )
    parser.add_argument(
        "--metric", help="the score that counts, such as 'box AP' (default: the model's main one)"
    )


class PhotoInputs:
    def __init__(
        self, sources: Sequence[Path], limit: int | None, size: tuple[int, int] | None
    ) -> None:
        self.paths, self.size = find_photos(sources)[:limit], size
        self._readable: list[Path] | None = None

    def sources(self, model: MetaArch) -> Iterator[Source]:
        for path in tqdm(self.readable(), unit="photo", leave=False):
            yield photo_source(model, path, self.size)

    def items(self, model: MetaArch) -> Iterator[Record]:
        """Yield one input per photo."""
        return (source.item for source in self.sources(model))

    def readable(self) -> list[Path]:
        """Return the photos. Bad files are reported, once, and left out."""
        if self._readable is None:
            self._readable = list(filter(_is_readable, self.paths))
        if self.paths and not self._readable:
            raise InputError("none of the photos can be read")
        return self._readable


def _is_readable(path: Path) -> bool:
    try:
        read_photo(path)
    except InputError as error:
        print(f"skipped: {error}", file=sys.stderr)
        return False
    return True
