"""What a model's project fills in, so that one ONNX file gives its answers on any photo."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from token_adapter.d2.modeling.tracing import resize, resize_pixels, sides_of
from token_adapter.ops.sizes import share_of

# What a ready file can return, for a photo of H x W, in the order in which it does.
OUTPUTS = {
    "scores": "float (n,): of each instance, best first",
    "classes": "int (n,): each instance's index in class_names",
    "boxes": "float (n, 4): x0, y0, x1, y1 in the photo's pixels",
    "masks": "bool (n, H, W)",
    "segment_ids": "int (H, W): the panoptic segments, from 1; 0 is void",
    "segment_classes": "int (m,): the class of segment 1, 2 and so on",
    "labels": "int (H, W): each pixel's semantic class",
}
# And what the other scopes return.
RAW_OUTPUTS = {
    "pred_logits": "float (1, queries, classes): a sigmoid makes them scores",
    "pred_boxes": "float (1, queries, 4): centre x and y, width and height, as shares of the input",
    "pred_masks": "float (1, queries, h, w): logits; a pixel is inside above 0",
    "logits": "float (1, classes, H, W)",
    "tokens": "float: the encoder's output, in the shape that its library gives it",
    **{
        f"res{stage + 1}": f"float (1, C, h, w): the features of stage {stage}"
        for stage in range(1, 5)
    },
}


class Ready(ABC):
    """It is traced once, with free sizes: see `ops/sizes.py`."""

    outputs: Sequence[str]  # of `OUTPUTS`

    def __init__(self, model: Any) -> None:
        self.model, self.prepare = model, model.prepare

    def __call__(self, image: Tensor, threshold: Tensor, margin: Tensor) -> Sequence[Tensor]:
        """`image` is RGB, (H, W, 3) in uint8. Boxes are clipped `margin` pixels outside it."""
        pixels = image.permute(2, 0, 1).float()
        resized = self.resized(pixels.flip(0) if self.prepare.reads_bgr else pixels)
        results = self.predict(self.model.normalise(resized), pixels.shape[1:], threshold)
        limits = _as_corners(sides_of(pixels.shape[1:])) + margin
        return [
            result.maximum(-margin).minimum(limits) if name == "boxes" else result
            for name, result in zip(self.outputs, results, strict=True)
        ]

    @abstractmethod
    def predict(self, image: Tensor, size: Any, threshold: Tensor) -> Sequence[Tensor]:
        """Map the normalised input (3, h, w) of a photo of `size` to the `outputs`."""

    def resized(self, pixels: Tensor) -> Tensor:
        """Do to (3, H, W) what the model's `InputMaker` does."""
        (short, long), sides = self.prepare.limits, sides_of(pixels.shape[1:]).double()
        if short:
            sides = sides * (sides.new_tensor(short) / sides.min())
            size = (
                (sides * (sides.new_tensor(long) / sides.max()).clamp(max=1) + 0.5)
                .long()
                .clamp(min=1)
            )
            pixels = resize_pixels(pixels, (size[0], size[1]), self.prepare.mode)
        if self.prepare.scale == 1:
            return pixels
        return resize(
            pixels, [share_of(n, self.prepare.scale) for n in pixels.shape[1:]], "bilinear"
        )


def best_first(scores: Tensor, threshold: Tensor) -> Tensor:
    """Return the indices of the `scores` that reach `threshold`."""
    ranked, order = scores.sort(descending=True)
    return order[ranked >= threshold]


def in_pixels(shares: Tensor, extent: Tensor) -> Tensor:
    """Scale corners (n, 4) by an `extent`, height and width."""
    return shares * _as_corners(extent)


def _as_corners(sides: Tensor) -> Tensor:
    return sides.flip(0).repeat(2).float()
