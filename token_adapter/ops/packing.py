"""Copies of weights in oneDNN's own layout, and how to tell that a copy is out of date.

oneDNN otherwise repacks a weight on every call. With a few hundred tokens that is a large share of
the product's time, and reducing the tokens would not shorten it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from token_adapter.ops.backend import shape_cache

MOST_ROWS = 1536  # with more, repacking is cheap and a copy is not worth its memory


class _Packed(NamedTuple):
    weight: Tensor
    fingerprint: Tensor


_copies = WeakIdKeyDictionary()  # an entry goes with its parameter


def packed(weight: Tensor, rows: int) -> Tensor:
    """Return the form of `weight` to multiply `rows` tokens with."""
    if not isinstance(weight, nn.Parameter) or rows > MOST_ROWS or weight.dtype != torch.float32:
        return weight
    current, copy = fingerprint(weight), _copies.get(weight)
    if copy is None or not torch.equal(copy.fingerprint, current):
        layout = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), MOST_ROWS)
        copy = _copies[weight] = _Packed(layout, current)
    return copy.weight


def fingerprint(weight: Tensor) -> Tensor:
    """Return the bits of the product of `weight` (out, in) with a fixed token.

    A write through `.data` or NumPy leaves no trace but the values, so all of them are read. This
    sees any change beyond a product's own rounding, even a permutation, which a checksum misses.
    """
    if weight.dtype == torch.float32:
        return torch.mv(weight.detach(), _probe(int(weight.shape[1]))).view(torch.int32)
    # Two bfloat16 read as one float32, in which the first hardly counts. A checksum covers that.
    bits = weight.detach().contiguous()
    checksum = bits.view(torch.int64).sum(dim=1).view(torch.int32)
    return torch.cat([fingerprint(bits.view(torch.float32)), checksum])


@shape_cache
def _probe(width: int) -> Tensor:
    """Return (width,) values with no pattern, and none near zero."""
    noise = torch.arange(1, width + 1, dtype=torch.float64, device="cpu").square().sin()
    return (noise + noise.sign()).float()
