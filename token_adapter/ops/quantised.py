"""The arithmetic of int8, on N tokens.

Each row of a weight has a scale, and so has each token. Nothing is ever clipped, and a token's
result does not depend on the others in its call.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LEAST_STEP = 1e-30
HEADROOM = 1.25  # of a fixed range, over the calibrated one
# Added to a small float32, this leaves the nearest integer in the lowest bits: rounding and
# converting then take two fast passes.
_ROUNDER = 1.5 * 2**23
_MOST_GAIN = 64
_TRAILER = 8  # the bytes in which FBGEMM puts a token's step and lowest value, after its own


class _Product:
    """Whole weights (out, in, k, k) in oneDNN's layout.

    Linear layers run as convolutions too: on AVX2 only those scale, add and round in the kernel.
    """

    def __init__(self, whole: Tensor) -> None:
        self._zeros = torch.zeros(len(whole), dtype=torch.long, device="cpu")
        self._geometry = [1, 1], [whole.shape[2] // 2] * 2, [1, 1], 1
        self._packed = torch.ops.onednn.qconv_prepack(
            whole.to(torch.int8), whole.new_ones(len(whole)), 1.0, 0, *self._geometry, None
        )

    def __call__(
        self,
        grid: Tensor,
        steps: Tensor,
        bias: Tensor | None,
        zero: int = 0,
        as_bytes: bool = False,
    ) -> Tensor:
        """Map bytes (H, W, in) to (H, W, out). As bytes, the results are clamped to 0 to 255."""
        operands = grid[None].permute(0, 3, 1, 2), 1.0, zero, self._packed, steps, self._zeros, bias
        result: Any = 1.0, 0, None if as_bytes else torch.float32, "none", [], ""
        maps = torch.ops.onednn.qconv2d_pointwise(*operands, *self._geometry, *result)
        return maps[0].permute(1, 2, 0)


class QuantisedWeight:
    """A float32 weight (out, in), which is used up.

    Input channels that stand out would set every token's scale, so they are shrunk at the weight's
    expense. `ranges` (3, in), each channel's lowest, highest and mean value, shows which they are.
    """

    def __init__(self, weight: Tensor, ranges: Tensor | None = None) -> None:
        balanced = quantise(weight, ranges, largest_weight())
        whole, self.steps, self.gain, self.shift, self.centre_output = balanced
        # A zero point per token gains up to a bit, and costs a pass over the output.
        self.is_symmetric = weight.shape[0] > weight.shape[1]
        padded = whole if self.is_symmetric else F.pad(whole, (0, _TRAILER))
        self.product = _Product(padded[..., None, None])
        self.of_ones = whole.sum(dim=1) * self.steps
        # A whole row, since addcmul is slow when two of its operands are single values.
        self._middle, self._offset = torch.full_like(weight[0], _ROUNDER + 128), -128 * self.of_ones

    def multiply(self, x: Tensor, bias: Tensor | None, into: Tensor | None = None) -> Tensor:
        """Map float32 (N, in) to (N, out). With `into`, `x` is a hidden layer, and is used up."""
        scratch = None if into is None else x
        if self.shift is not None:
            x = scratch = torch.addcmul(self.shift, x, self.gain, out=scratch)
            bias = self.centre_output if bias is None else bias + self.centre_output
        elif self.gain is not None:
            x = scratch = torch.mul(x, self.gain, out=scratch)
        if self.is_symmetric:
            size = torch.maximum(x.amax(dim=1, keepdim=True), x.amin(dim=1, keepdim=True).neg_())
            step = size.div_(127).clamp_(min=LEAST_STEP)
            rounded = torch.addcmul(self._middle, x, step.reciprocal(), out=scratch)
            y = self.product(_low_bytes(rounded)[None], self.steps, self._offset)[0]
            return _scaled(y, step, bias, y if into is None else into)
        tokens = torch.ops.quantized.embedding_bag_byte_prepack(x)  # in one pass
        step, lowest = (trailer := x.new_empty(len(x), 2)).split(1, dim=1)
        trailer.view(torch.uint8).copy_(tokens[:, -_TRAILER:])
        # FBGEMM overlooks a NaN. A hidden token has either none or nothing else.
        step.add_(x.sum(dim=1, keepdim=True) if into is None else x[:, :1], alpha=0)
        y = self.product(tokens[None], self.steps, None)[0]
        return _scaled(y, step, bias, y if into is None else into).addcmul_(lowest, self.of_ones)


class ByteMlp:
    """A calibrated MLP around a ReLU, whose first product hands bytes straight to its second.

    That takes fixed scales. It names the tokens that do not fit them, for the caller to do again.
    """

    def __init__(self, first: Tensor, second: Tensor, inputs: Tensor, hidden: Tensor) -> None:
        """Takes both float32 weights, which are used up, and the ranges of what each reads."""
        whole, steps, gain, shift, self._centre_output = quantise(first, inputs, largest_weight())
        later, later_steps, later_gain, *_ = quantise(second, hidden, largest_weight())
        self._first, self._second = (_Product(one[..., None, None]) for one in (whole, later))
        step = (HEADROOM / 127 * (inputs[:2] * gain + shift).abs().max()).clamp(min=1e-6)
        hidden_step = (HEADROOM / 255 * (hidden[1] * later_gain).max()).clamp(min=1e-6)
        self._gain, self._shift = gain / step, shift / step + 128
        self._to_bytes = later_gain / hidden_step  # a ReLU lets a factor through
        self._steps, self._later_steps = steps * step * self._to_bytes, later_steps * hidden_step
        self._offset = -128 * whole.sum(dim=1) * self._steps

    def multiply(
        self, x: Tensor, first_bias: Tensor | None, second_bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Map (N, in) to (N, out), and to the rows whose results are void, if there are any."""
        bias = self._centre_output if first_bias is None else self._centre_output + first_bias
        bias = torch.addcmul(self._offset, bias, self._to_bytes)
        x = torch.addcmul(self._shift, x, self._gain)
        fits = (x.amin(dim=1) >= 0) & (x.amax(dim=1) <= 255)
        hidden = self._first(_low_bytes(x.add_(_ROUNDER))[None], self._steps, bias, as_bytes=True)
        fits &= hidden[0].amax(dim=1) < 255
        y = self._second(hidden, self._later_steps, second_bias)[0]
        return y, None if fits.all() else (~fits).nonzero()[:, 0]


class QuantisedConvolution:
    """A float32 weight (out, in, k, k), which is used up. Its pixels share their image's scale."""

    def __init__(self, weight: Tensor) -> None:
        self._steps = (weight.abs().amax(dim=(1, 2, 3)) / largest_weight()).clamp(min=LEAST_STEP)
        self._product = _Product(weight.div_(self._steps.view(-1, 1, 1, 1)).round_())

    def multiply(self, grid: Tensor, bias: Tensor | None) -> Tensor:
        """Map one image (H, W, in) to (H, W, out)."""
        low, high = grid.aminmax()
        step = ((high.clamp(min=0) - low.clamp(max=0)) / 254).clamp(min=LEAST_STEP)
        zero = int((-low.clamp(max=0) / step).nan_to_num(0, 0, 0).ceil())
        pixels = torch.empty_like(grid, dtype=torch.uint8)
        for rows, into in zip(grid.split(8), pixels.split(8), strict=True):  # within the cache
            into.copy_((rows / step).add_(_ROUNDER + zero).view(torch.int32))
        return self._product(pixels, self._steps * step, bias, zero)


def quantise(weight: Tensor, ranges: Tensor | None, most: int) -> tuple[Any, ...]:
    """Use up `weight`. Returns it in whole steps, each row's step, and how to balance the input.

    That is a gain, a shift to add after it, and what the shift takes from the output, or None.
    """
    gain, shift, centre_output = _balancing_gain(weight, ranges), None, None
    if gain is not None:
        if ranges is not None and not _reads_activations(weight):
            shift, centre_output = -ranges[2] * gain, torch.mv(weight, ranges[2])
        weight.div_(gain)
    steps = (torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)) / most).clamp(min=LEAST_STEP)
    return weight.div_(steps[:, None]).round_(), steps, gain, shift, centre_output


def _balancing_gain(weight: Tensor, ranges: Tensor | None) -> Tensor | None:
    """Return a factor (in,) for each input channel. The rules gave the least error on real ViTs."""
    columns = torch.linalg.vector_norm(weight, dim=0)
    columns = (columns / columns.median().clamp(min=LEAST_STEP)).clamp(1 / _MOST_GAIN, _MOST_GAIN)
    if ranges is None:
        # After a norm, the largest channels tend to be those that the weight all but ignores.
        return columns.clamp(max=1) if weight.shape[0] > weight.shape[1] else None
    low, high, mean = ranges
    sizes = torch.maximum(high - mean, mean - low)
    # A channel that was quiet in calibration may not be later, so none counts as below the median.
    sizes = (sizes / sizes.median().clamp(min=1e-6)).clamp(1, _MOST_GAIN**2)
    return columns.sqrt() * sizes ** (-0.25 if _reads_activations(weight) else -0.5)


def _reads_activations(weight: Tensor) -> bool:
    """Whether this is an MLP's second layer, whose inputs are mostly zero and peak at random."""
    return weight.shape[0] < weight.shape[1]


def _scaled(y: Tensor, step: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    return torch.mul(y, step, out=out) if bias is None else torch.addcmul(bias, y, step, out=out)


def _low_bytes(rounded: Tensor) -> Tensor:
    return rounded.view(torch.int32).to(torch.uint8)


@functools.cache
def largest_weight() -> int:
    """Return 127, or 63 on a processor without VNNI, which adds pairs of products in 16 bits."""
    side, ones = 64, torch.ones(64, dtype=torch.float32, device="cpu")
    tokens = torch.full((1, side, side), 255, dtype=torch.uint8, device="cpu")
    sums = _Product(127 * ones.outer(ones)[..., None, None])(tokens, ones, None)
    return 127 if bool((sums == side * 255 * 127).all()) else 63
