"""Running a network over an image in overlapping windows."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

LONGEST_STRIP = 16  # windows; enlarging a thinner strip in proportion would exhaust the memory


def sliding_logits(
    logits_of: Callable[[Tensor], Tensor], image: Tensor, window: int, stride: int, batch: int
) -> Tensor:
    """Map a normalised `image` (3, H, W) to the mean logits of the windows over each pixel.

    An image that is smaller than the window is enlarged, and so is the result, (K, H', W').
    """
    height, width = image.shape[1:]
    if min(height, width) < window:
        long = int(max(height, width) / min(height, width) * window)
        long = min(long, max(height, width, LONGEST_STRIP * window))
        height, width = (window, long) if height < width else (long, window)
        image = F.interpolate(image[None], (height, width), mode="bilinear")[0]
    windows = list(product(_spans(height, window, stride), _spans(width, window, stride)))
    if len(windows) == 1:
        return logits_of(image[None])[0]

    total, cover = None, image.new_zeros(height, width)
    for first in range(0, len(windows), batch):
        chunk = windows[first : first + batch]
        logits = logits_of(torch.stack([image[:, y, x] for y, x in chunk]))
        if total is None:  # channels last, as the logits are
            total = logits.new_zeros(height, width, logits.shape[1]).permute(2, 0, 1)
        for (y, x), window_logits in zip(chunk, logits, strict=True):
            total[:, y, x] += window_logits
            cover[y, x] += 1
    assert total is not None
    return total.div_(cover)


def _spans(side: int, window: int, stride: int) -> list[slice]:
    starts = *range(0, side - window, stride), side - window  # the last ends with the image
    return [slice(start, start + window) for start in starts]
