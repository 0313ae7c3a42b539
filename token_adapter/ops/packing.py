"""Copies of weights in oneDNN's own layout, and how to tell that a copy is out of date.

oneDNN otherwise repacks a weight on every call. With a few hundred tokens that is a large share of
the product's time, and reducing the tokens would not shorten it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from token_adapter.ops.backend import has_avx512, is_recording

MOST_ROWS = 1536  # with more, repacking is cheap and a copy is not worth its memory
WHOLE_ROW_EVERY = 251


class _Packed(NamedTuple):
    weight: Tensor
    checksum: Tensor


_TRUSTED = "token_adapter_trusted"
_copies = WeakIdKeyDictionary()  # an entry goes with its parameter


def packed(weight: Tensor, rows: int) -> Tensor:
    """Return the form of `weight` to multiply `rows` tokens with."""
    if not isinstance(weight, nn.Parameter) or rows > MOST_ROWS or weight.dtype != torch.float32:
        return weight
    if not (is_trusted(weight) or has_avx512()):  # the check would cost more than it saves
        return weight
    current, copy = checksum(weight), _copies.get(weight)
    if copy is None or not torch.equal(copy.checksum, current):
        layout = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), MOST_ROWS)
        copy = _copies[weight] = _Packed(layout, current)
    return copy.weight


def prefers_mkl(weight: Tensor) -> bool:
    """On one AVX2 core oneDNN is the slower library, unless it has a packed copy."""
    is_alone = weight.dtype == torch.float32 and not is_recording() and torch.get_num_threads() == 1
    return is_alone and not (is_trusted(weight) or has_avx512())


def trust_versions(model: nn.Module) -> None:
    """Promise that no one writes to the weights behind torch's back, so that none need be read."""
    for parameter in model.parameters():
        vars(parameter)[_TRUSTED] = True


def is_trusted(weight: Tensor) -> bool:
    return _TRUSTED in vars(weight)


def checksum(weight: Tensor) -> Tensor:
    """Return integers that change when `weight` (out, ...) does.

    A write through `.data` or NumPy leaves no trace but the values, so all of them are read, and
    each row's bits are summed. A few whole rows show columns that were reordered or negated.
    """
    version = 0 if weight.is_inference() else weight._version
    if is_trusted(weight):
        return torch.tensor([weight.data_ptr(), version], device="cpu")
    bits = weight.detach().flatten(1).contiguous()
    size, per_word = bits.element_size(), 8 // bits.element_size()
    fits_words = not (bits.shape[1] % per_word or bits.storage_offset() % per_word)
    bits = bits.view(torch.int64 if fits_words else torch.int32 if size == 4 else torch.int16)
    return torch.cat([bits.sum(dim=1) + version, bits[::WHOLE_ROW_EVERY].flatten()])
