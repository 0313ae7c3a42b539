"""Ridge regressions that take their rows a photo at a time, and the form in which they are kept."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.linear import Dense, linear


class Regression:
    """Fits an affine map (in + 1, out), whose last row is the constant."""

    def __init__(self) -> None:
        self._sums = torch.zeros(())  # the inputs' products with themselves, and with the targets

    def add(self, inputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        """Take rows (n, in) and (n, out), each counting as its one of `weights` (n, 1)."""
        inputs = F.pad(inputs, (0, 1), value=1)
        weighted = inputs if weights is None else inputs * weights
        columns = torch.cat([inputs, targets], dim=1).t().contiguous()
        self._sums = self._sums + linear(weighted.t().contiguous(), Dense(columns)).cpu()

    def solve(self, penalty: float) -> Tensor:
        """`penalty` is a share of the inputs' mean variance. The constant has none."""
        size = len(self._sums)
        gram, products = self._sums[:, :size].double(), self._sums[:, size:].double()
        spread = (gram.diagonal() - gram[-1].square() / gram[-1, -1])[:-1].mean()
        gram.diagonal()[:-1] += penalty * spread + 1e-6 * gram[-1, -1]
        return torch.linalg.solve(gram, products).float()


def compact(name: str, affine: Tensor) -> dict[str, Tensor]:
    """Keep a square map in 8 bits. Its diagonal and constant are larger, and stay as they are."""
    diagonal, rest = affine.diagonal(), affine[:-1].clone().fill_diagonal_(0)
    steps = rest.abs().amax(dim=0).clamp(min=1e-20) / 127
    return {
        name: (rest / steps).round().to(torch.int8).contiguous(),
        f"{name}_rows": torch.stack([steps, diagonal, affine[-1]]),
    }


def expand(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """Undo `compact`."""
    steps, diagonal, constant = tensors[f"{name}_rows"]
    return torch.cat([tensors[name] * steps + diagonal.diag(), constant[None]])


def then(first: Tensor, second: Tensor) -> Tensor:
    """Return the affine map that does `first`, and then `second`."""
    product = linear(first, Dense(second[:-1].t().contiguous()))
    return torch.cat([product[:-1], product[-1:] + second[-1]])
