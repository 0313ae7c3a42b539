"""Turning a photo into one of Detectron2's inputs, as each model's evaluation protocol says."""

from __future__ import annotations

import copy
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from token_adapter.d2.checkpoint.preprocessing import IMAGENET, Preprocessing, read_preprocessing
from token_adapter.d2.checkpoint.repository import read_settings
from token_adapter.errors import InputError


class InputMaker:
    """Resizes as Detectron2's test loader does. A model with another protocol subclasses it."""

    mode = "bilinear"  # its antialiased filter, or `plain` for bilinear without antialiasing

    def __init__(self, cfg: CfgNode) -> None:
        self.limits = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.reads_bgr = cfg.INPUT.FORMAT == "BGR"
        self.scale = cfg.INPUT.SCALE_TEST

    def __deepcopy__(self, memo: Any) -> InputMaker:
        return self  # it never changes, and may hold a model that finds the prompts

    def at_scale(self, scale: float) -> InputMaker:
        """Return one with another `INPUT.SCALE_TEST`."""
        other = copy.copy(self)
        other.scale = scale
        return other

    def __call__(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        """`photo` is RGB, (H, W, 3)."""
        return self.at_test_scale(self.usual(photo))

    def load_helpers(self) -> None:
        """Load now what the first call would, such as a model that finds the prompts."""

    def usual(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        """Return the input at the size of the model's protocol."""
        return {"image": self.resized(photo), "height": photo.shape[0], "width": photo.shape[1]}

    def at_test_scale(self, item: dict[str, Any]) -> dict[str, Any]:
        """Apply `INPUT.SCALE_TEST`, unless the input has a scale already."""
        return item if self.scale == 1 or "scale" in item else self.scaled(item, self.scale)

    def scaled(self, item: dict[str, Any], scale: float) -> dict[str, Any]:
        """Return the input with a smaller image. The result keeps its size."""
        height, width = item["image"].shape[1:]
        image, scale = self.shrunk(item, scale)
        scale *= item.get("scale", 1)
        return {"height": height, "width": width, **item, "image": image, "scale": scale}

    def shrunk(self, item: dict[str, Any], scale: float) -> tuple[Tensor, float]:
        """Return the smaller image, and the nearest scale that the model can take."""
        size = [max(1, round(scale * side)) for side in item["image"].shape[1:]]
        image = F.interpolate(item["image"][None].float(), size, mode="bilinear", antialias=True)
        return image[0], scale

    def of_record(self, photo: NDArray[np.uint8], record: dict[str, Any]) -> dict[str, Any]:
        """Like a call, for a dataset's photo. A model that is prompted with labels adds them."""
        return self(photo)

    def of_dataset(self, photo: NDArray[np.uint8], record: dict[str, Any]) -> dict[str, Any]:
        """Return `of_record`, with the photo's name and id."""
        names = {key: record[key] for key in ("file_name", "image_id") if key in record}
        return names | self.of_record(photo, record)

    def resized(self, photo: NDArray[np.uint8], factor: float = 1.0) -> Tensor:
        """Return (3, h, w), within `factor` times the limits. A short side of 0 keeps the size."""
        short, long = (int(limit * factor) for limit in self.limits)
        pixels = self.fitted(photo, short, long) if short else photo
        pixels = pixels[..., ::-1] if self.reads_bgr else pixels
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def fitted(self, photo: NDArray[np.uint8], short: int, long: int) -> NDArray[Any]:
        size = _detectron2_size(photo.shape[1], photo.shape[0], short, long)
        return np.asarray(Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR))


class PatchInputs(InputMaker):
    """For transformers' models: the long side is whole patches, and resizing is antialiased."""

    patch_key: str
    normalisation, usual_side = IMAGENET, 1024  # where a checkpoint names none
    paddings: tuple[bool, ...] = True, False  # values of `do_pad` that change nothing
    stretches = True  # to a square; else the model pads it to one

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.side, self.patch = cfg.INPUT.MAX_SIZE_TEST, attrgetter(self.patch_key)(cfg)
        if self.reads_bgr:
            raise InputError("this model needs INPUT.FORMAT RGB")
        if self.side <= 0 or self.side % self.patch:
            raise InputError(
                f"INPUT.MAX_SIZE_TEST must be a multiple of the patch size, {self.patch}, "
                f"got {self.side}"
            )

    @classmethod
    def stored_preprocessing(
        cls, source: str, key: str = "MODEL.WEIGHTS"
    ) -> tuple[Preprocessing, int]:
        """Return a checkpoint's image processor, and the side of the square that it makes."""
        preprocessing = read_preprocessing(source, key, cls.normalisation)
        config = read_settings(source, "config.json", key)
        sized = config.get("prompt_encoder_config") or config.get("vision_config") or {}
        size: Any = preprocessing.settings.get("size")
        sides = [*size.values()] if isinstance(size, dict) else np.ravel(size).tolist()
        numbers = (side for side in sides if isinstance(side, int) and side)
        side = next(numbers, sized.get("image_size", cls.usual_side))
        square = {"height": side, "width": side}
        sizes = [square, [side, side]] if cls.stretches else [{"longest_edge": side}]
        preprocessing.require("size", side, *sizes)
        preprocessing.require("pad_size", square, side)
        preprocessing.require("do_resize", True)
        preprocessing.require("do_center_crop", False)
        preprocessing.require("do_pad", *cls.paddings)
        return preprocessing, side

    def size_at(self, height: int, width: int, long: int) -> tuple[int, int]:
        """Return the size of a photo's image, given its long side."""
        if self.stretches:
            return long, long
        rows, columns = (int(side * (long / max(height, width)) + 0.5) for side in (height, width))
        return max(1, rows), max(1, columns)

    def usual(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        height, width = photo.shape[:2]
        image = self._resampled(channels_first(photo), self.side)
        return {"image": image, "height": height, "width": width, "original": photo}

    def shrunk(self, item: dict[str, Any], scale: float) -> tuple[Tensor, float]:
        """Resample the photo itself where it is at hand: resizing twice blurs."""
        usual = max(item["image"].shape[1:])
        long = self.patch * max(1, round(scale * usual / self.patch))
        pixels = channels_first(item["original"]) if "original" in item else item["image"]
        return self._resampled(pixels, long), long / usual

    def _resampled(self, pixels: Tensor, long: int) -> Tensor:
        size = self.size_at(pixels.shape[1], pixels.shape[2], long)
        return F.interpolate(pixels[None], size, mode=self.mode, antialias=True)[0].contiguous()


def channels_first(photo: NDArray[np.uint8]) -> Tensor:
    return torch.from_numpy(np.require(photo, requirements=("C", "W"))).permute(2, 0, 1)


def _detectron2_size(width: int, height: int, short: int, long: int) -> tuple[int, int]:
    """Round as `ResizeShortestEdge` does, but keep at least one pixel of a thin strip."""
    least = min(width, height)
    sides = [short if side == least else short / least * side for side in (width, height)]
    shrink = min(1.0, long / max(sides))
    return max(1, int(sides[0] * shrink + 0.5)), max(1, int(sides[1] * shrink + 0.5))
