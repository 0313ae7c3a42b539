"""The arithmetic of an int8 linear layer: a scale per row of the weight, and one per token.

No scale is fixed in advance, so nothing is clipped, and a token's result does not depend on the
others in its call.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

# Added to a small float32, this leaves the nearest integer in the lowest bits: rounding and
# converting then take two fast passes.
_ROUNDER = 1.5 * 2**23
_LEAST_STEP = 1e-30
_MOST_GAIN = 64
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.long, device="cpu")


class QuantisedWeight:
    """A float32 weight (out, in), which is used up, in oneDNN's layout.

    Input channels that stand out would set every token's scale, so they are shrunk at the weight's
    expense. `ranges` (3, in), each channel's lowest, highest and mean value, shows which they are.
    """

    def __init__(self, weight: Tensor, ranges: Tensor | None = None) -> None:
        self.gain = _balancing_gain(weight, ranges)
        self.shift = self.centre_output = None
        if self.gain is not None:
            if ranges is not None and not _reads_activations(weight):
                self.shift, self.centre_output = -ranges[2] * self.gain, torch.mv(weight, ranges[2])
            weight.div_(self.gain)
        largest = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1))
        self.steps = (largest / largest_weight()).clamp(min=_LEAST_STEP)
        whole = weight.div_(self.steps[:, None]).round_()
        self.packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.per_zero = -whole.sum(dim=1) * self.steps  # undoes a zero point of 1
        # A whole row, since addcmul is slow when two of its operands are single values.
        rounder = torch.full_like(weight[0], _ROUNDER)
        self.from_zero, self.around_middle = (rounder, None), (rounder + 128, 128 * self.per_zero)
        # A zero point per token gains up to a bit, and costs a pass over the output.
        self.is_symmetric = weight.shape[0] > weight.shape[1]

    def multiply(
        self, x: Tensor, bias: Tensor | None, overwrite: bool = False, signed: bool = True
    ) -> Tensor:
        """Map float32 (N, in) to (N, out).

        With `overwrite`, `x` serves as scratch space. Unless `signed`, none of it is negative.
        """
        if self.shift is not None:
            assert self.gain is not None and self.centre_output is not None
            x = torch.addcmul(self.shift, x, self.gain, out=x if overwrite else None)
            bias = self.centre_output if bias is None else bias + self.centre_output
            overwrite = signed = True
        elif self.gain is not None:
            x, overwrite = torch.mul(x, self.gain, out=x if overwrite else None), True
        high, scratch = x.amax(dim=1, keepdim=True), x if overwrite else None
        if signed and not self.is_symmetric:
            low = x.amin(dim=1, keepdim=True).clamp_(max=0)
            step = high.clamp_(min=0).sub_(low).div_(254).clamp_(min=_LEAST_STEP)
            zero = low.div_(step).neg_().ceil_()
            rounded = torch.mul(x, step.reciprocal(), out=scratch).add_(zero + _ROUNDER)
            y = _product(_low_bytes(rounded), self.packed, self.steps).addcmul_(zero, self.per_zero)
        else:
            if signed:
                high = torch.maximum(high, x.amin(dim=1, keepdim=True).neg_())
            step = high.div_(127 if signed else 255).clamp_(min=_LEAST_STEP)
            rounder, offset = self.around_middle if signed else self.from_zero
            rounded = torch.addcmul(rounder, x, step.reciprocal(), out=scratch)
            y = _product(_low_bytes(rounded), self.packed, self.steps, offset)
        return y.mul_(step) if bias is None else torch.addcmul(bias, y, step, out=y)


def _low_bytes(rounded: Tensor) -> Tensor:
    return rounded.view(torch.int32).to(torch.uint8)


def _balancing_gain(weight: Tensor, ranges: Tensor | None) -> Tensor | None:
    """Return a factor (in,) for each input channel. The rules gave the least error on real ViTs."""
    columns = torch.linalg.vector_norm(weight, dim=0)
    columns = (columns / columns.median().clamp(min=_LEAST_STEP)).clamp(1 / _MOST_GAIN, _MOST_GAIN)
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


@functools.cache
def largest_weight() -> int:
    """Return 127, or 63 on a processor without VNNI, which adds pairs of products in 16 bits."""
    side = 64
    tokens = torch.full((side, side), 255, dtype=torch.uint8)
    weight = torch.ops.onednn.qlinear_prepack(torch.full((side, side), 127, dtype=torch.int8), None)
    sums = _product(tokens, weight, torch.ones(side, dtype=torch.float32))
    return 127 if bool((sums == side * 255 * 127).all()) else 63


def _product(tokens: Tensor, packed: Tensor, steps: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        tokens, 1.0, 0, packed, steps, _NO_ZERO_POINT, bias, 1.0, 0, torch.float32, "none", [], ""
    )
