"""The arithmetic of int8, on N tokens.

Each row of a weight has a scale, and so has each token. Nothing is ever clipped, and a token's
result does not depend on the others in its call.

A trained model's tokens can peak at hundreds of times their mean size, in channels that vary, and
the other channels then round badly. Two things prevent that. Tokens and weight rows are rotated by
a Hadamard matrix, which spreads each peak over a group of channels and changes no product. And
zero is always one of the levels, since most of a hidden layer lies close to it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import has_avx512

GROUP = 16  # channels that are rotated together; 32 cost twice as much, and gain little
LEAST_STEP = 1e-30
# Added to a small float32, this leaves the nearest integer in the lowest bits: rounding and
# converting then take two fast passes.
_ROUNDER = 1.5 * 2**23
# oneDNN's scale, zero, type and activation
_FLOAT_OUTPUT: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""

Product = Callable[[Tensor, Tensor | None], Tensor]  # bytes (N, in) and a bias to float32 (N, out)


@functools.cache
def hadamard() -> Tensor:
    """Return the rotation of one group, (GROUP, GROUP). It is its own inverse."""
    channels = range(GROUP)
    signs = [[(-1) ** (row & column).bit_count() for column in channels] for row in channels]
    return torch.tensor(signs, dtype=torch.float32, device="cpu") / math.sqrt(GROUP)


def rotate(rows: Tensor) -> Tensor:
    """Map float32 (N, C) to a new (N, C'), where zeros fill C up to whole groups."""
    if missing := -rows.shape[1] % GROUP:
        rows = F.pad(rows, (0, missing))
    # oneDNN is twice as fast at this as MKL, and reads a transposed weight where it lies.
    groups, rotation = rows.reshape(-1, GROUP), hadamard().t()
    return torch.ops.mkldnn._linear_pointwise(groups, rotation, None, "none", [], "").view_as(rows)


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a float32 weight (out, in) as int8, and each row's step (out,).

    Without VNNI, a processor adds the products of two neighbouring channels in 16 bits, so the
    sum of their weights has to fit in a byte too. All processors get these same weights.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    largest = torch.cat([weight, pair_sums], dim=1).abs_().amax(dim=1)
    steps = (largest / 127).clamp(min=LEAST_STEP)
    return (weight / steps[:, None]).round_().to(torch.int8), steps


def _matrix_product(integers: Tensor, steps: Tensor) -> Product:
    """Pack an int8 weight (out, in), in a layout of oneDNN's that serves any number of tokens."""
    packed = torch.ops.onednn.qlinear_prepack(integers, None)
    weight = packed, steps, torch.zeros_like(steps, dtype=torch.long)

    def product(tokens: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(tokens, 1.0, 0, *weight, bias, *_FLOAT_OUTPUT)

    return product


def _convolution_product(integers: Tensor, steps: Tensor) -> Product:
    """The same as a 1 x 1 convolution, which is faster on plain AVX2.

    With newer instructions its layout follows the input's shape, and oneDNN would reorder the
    weight in every call.
    """
    geometry = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation and groups
    packed = torch.ops.onednn.qconv_prepack(integers[..., None, None], steps, 1, 0, *geometry, None)
    weight = packed, steps, torch.zeros_like(steps, dtype=torch.long)

    def product(tokens: Tensor, bias: Tensor | None) -> Tensor:
        maps = tokens[None, None].permute(0, 3, 1, 2)  # (1, in, 1, N), channels last
        operands = maps, 1.0, 0, *weight, bias, *geometry, *_FLOAT_OUTPUT
        return torch.ops.onednn.qconv2d_pointwise(*operands)[0, :, 0].t()

    return product


@functools.cache
def _is_plain_avx2() -> bool:
    """Whether oneDNN has neither AVX-512 nor VNNI. Only a sum that saturates shows the latter."""
    side = 64
    integers = torch.full((side, side), 127, dtype=torch.int8, device="cpu")
    tokens = torch.full((side, side), 255, dtype=torch.uint8, device="cpu")
    steps = torch.ones(side, dtype=torch.float32, device="cpu")
    sums = _matrix_product(integers, steps)(tokens, None)
    return not has_avx512() and bool((sums < side * 255 * 127).any())


class QuantisedWeight:
    """The int8 copy of a float32 weight (out, in).

    The tokens `after_relu` are not rotated. They need no sign and are mostly exact zeros, so they
    round as well as they are.
    """

    def __init__(self, weight: Tensor, after_relu: bool = False) -> None:
        self.out_features, self.after_relu = len(weight), after_relu
        integers, steps = round_weight(weight if after_relu else rotate(weight))
        zero_point, self._levels = (0, 255) if after_relu else (128, 127)
        steps /= self._levels
        product = _convolution_product if _is_plain_avx2() else _matrix_product
        self._product = product(integers, steps)
        self._offset = -zero_point * integers.sum(dim=1, dtype=torch.int32) * steps
        # A whole row, since addcdiv is slow when two of its operands are single values.
        self._rounder = weight.new_full(integers.shape[1:], _ROUNDER + zero_point)

    def multiply(self, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        """Map float32 (N, in) to (N, out). Tokens `after_relu` are overwritten."""
        if self.after_relu:
            peaks = x.amax(dim=1, keepdim=True)
        else:
            x = rotate(x)
            peaks = torch.maximum(x.amax(dim=1, keepdim=True), x.amin(dim=1, keepdim=True).neg_())
        # A token of zeros gets arbitrary bytes, and its peak of 0 then cancels their product.
        torch.addcdiv(self._rounder, x, peaks, value=self._levels, out=x)
        y = self._product(x.view(torch.int32).to(torch.uint8), self._offset)
        out = y if out is None else out
        if bias is None:
            return torch.mul(y, peaks, out=out)
        return torch.addcmul(bias, y, peaks, out=out)
