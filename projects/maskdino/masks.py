"""Mask logits at the output size, computed only for the chosen queries and a band at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.linear import Dense, linear

Size = tuple[int, int]

BAND_VALUES = {"cpu": 2**21}  # cache-sized on CPU
DEFAULT_BAND_VALUES = 2**27


@dataclass(frozen=True)
class Masks:
    """The masks of one image."""

    embeddings: Tensor  # (Q, M)
    features: Tensor  # (h, w, M)
    padded: Size  # the network's input
    unpadded: Size  # the image within it
    output: Size

    def logits(self, queries: Tensor | slice) -> Tensor:
        """Return the logits of `queries` at the size of the features, (q, h, w)."""
        logits = linear(self.embeddings[queries], Dense(self.features.flatten(0, 1)))
        return logits.unflatten(1, self.features.shape[:2])

    def bands(self, queries: Tensor | slice) -> Iterator[tuple[slice, Tensor]]:
        """Yield rows of the output and the logits of `queries` there, (q, rows, W).

        The original resizes to the padded size, crops, and resizes again. Along each axis that is
        one linear map, so the padded size is never built.
        """
        logits = self.logits(queries)
        down, across = self._resize_matrix(0), self._resize_matrix(1).to(logits.device)
        height, width = self.output
        budget = BAND_VALUES.get(logits.device.type, DEFAULT_BAND_VALUES)
        step = max(16, budget // (max(1, len(logits)) * width))
        for top in range(0, height, step):
            band = down[top : top + step]
            used = band.any(dim=0).nonzero()[:, 0]
            rows = slice(int(used[0]), int(used[-1]) + 1)
            widened = linear(logits[:, rows], Dense(across))
            yield slice(top, top + step), band[:, rows].to(logits.device) @ widened

    def _resize_matrix(self, axis: int) -> Tensor:
        """Return the map (output lines, feature lines), found by resizing the identity."""
        lines = torch.eye(self.features.shape[axis])[None]
        lines = F.interpolate(lines, self.padded[axis], mode="linear")[..., : self.unpadded[axis]]
        return F.interpolate(lines, self.output[axis], mode="linear")[0].t().contiguous()
