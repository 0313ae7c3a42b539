"""Copies of weights in oneDNN's own layout.

oneDNN otherwise repacks a weight on every call. With a few hundred tokens that takes as long as
the product itself, and reducing the tokens would not shorten it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

MOST_ROWS = 1536  # with more, repacking is cheap and a copy is not worth its memory
PROBED_VALUES = 61


class _Packed(NamedTuple):
    weight: Tensor
    identity: tuple[int, int]
    probe: list[float]


_copies = WeakIdKeyDictionary()  # an entry goes with its parameter


def packed(weight: Tensor, rows: int) -> Tensor:
    """Return the form of `weight` to multiply `rows` tokens with."""
    lasting = isinstance(weight, nn.Parameter) and not weight.is_inference()
    if not lasting or rows > MOST_ROWS or weight.dtype != torch.float32:
        return weight
    # A change through `.data` leaves the version as it is, so some values are compared as well.
    identity = weight._version, weight.data_ptr()
    probe = weight.flatten()[:: weight.numel() // PROBED_VALUES + 1].tolist()
    copy = _copies.get(weight)
    if copy is None or copy.identity != identity or copy.probe != probe:
        layout = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), MOST_ROWS)
        copy = _copies[weight] = _Packed(layout, identity, probe)
    return copy.weight
