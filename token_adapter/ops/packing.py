"""Copies of weights in oneDNN's own layout.

oneDNN otherwise repacks a weight on every call. With a few hundred tokens that is a large share of
the product's time, and reducing the tokens would not shorten it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from token_adapter.ops.backend import has_avx512, is_recording
from token_adapter.ops.versions import is_trusted, weights_version

MOST_ROWS = 1536  # with more, repacking is cheap and a copy is not worth its memory


class _Packed(NamedTuple):
    weight: Tensor
    version: object


_copies = WeakIdKeyDictionary()  # an entry goes with its parameter


def packed(weight: Tensor, rows: int) -> Tensor:
    """Return the form of `weight` to multiply `rows` tokens with."""
    if not isinstance(weight, nn.Parameter) or rows > MOST_ROWS or weight.dtype != torch.float32:
        return weight
    if not (is_trusted(weight) or has_avx512()):  # the check would cost more than it saves
        return weight
    version, copy = weights_version([weight]), _copies.get(weight)
    if copy is None or copy.version != version:
        layout = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), MOST_ROWS)
        copy = _copies[weight] = _Packed(layout, version)
    return copy.weight


def prefers_mkl(weight: Tensor) -> bool:
    """On one AVX2 core oneDNN is the slower library, unless it has a packed copy."""
    is_alone = weight.dtype == torch.float32 and not is_recording() and torch.get_num_threads() == 1
    return is_alone and not (is_trusted(weight) or has_avx512())
