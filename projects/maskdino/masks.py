"""Mask logits at the output size, computed only for the chosen queries and a band at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from token_adapter.ops.bands import row_bands, unpadding_matrix
from token_adapter.ops.linear import Dense, linear
from token_adapter.ops.transfer import to_device
from token_adapter.ops.windows import Size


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
        across = Dense(to_device(self.resize_matrix(1), logits.device))
        per_row = len(logits) * self.output[1]
        for rows, source, down in row_bands(self.resize_matrix(0), per_row, logits.device):
            yield rows, down @ linear(logits[:, source], across)

    def resize_matrix(self, axis: int) -> Tensor:
        """Return the map (output lines, feature lines) of both resizes and the crop."""
        sizes = self.features.shape, self.padded, self.unpadded, self.output
        return unpadding_matrix(*(size[axis] for size in sizes))
