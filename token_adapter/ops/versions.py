"""The one check of whether weights have changed, for all that is derived from them and kept."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

WHOLE_ROW_EVERY = 251
_TRUSTED = "token_adapter_trusted"
# From a weight to its versions and copies, by form. Models that share weights share their copies.
copies = WeakIdKeyDictionary()


def trust_versions(model: nn.Module) -> None:
    """Promise that no one writes to the weights behind torch's back, so that none need be read."""
    for parameter in model.parameters():
        vars(parameter)[_TRUSTED] = True


def is_trusted(weight: Tensor) -> bool:
    return _TRUSTED in vars(weight)


def weights_version(weights: Iterable[Tensor], reads_values: bool = True) -> list[Hashable]:
    """Return a value that changes when any of `weights` does.

    A write through `.data` or NumPy leaves no trace but the values. So those are read too, unless
    they are trusted or lie on a device.
    """
    version: list[Hashable] = []
    for weight in weights:
        version += weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version
        if reads_values and weight.is_cpu and weight.is_floating_point() and not is_trusted(weight):
            version.append(_checksum(weight))
    return version


def cached_copy(weights: Sequence[Tensor], form: Hashable, build: Callable[[], Any]) -> Any:
    """Return what `build` makes of `weights`. It is built again once any of them changes."""
    version, by_form = weights_version(weights), copies.setdefault(weights[0], {})
    if form not in by_form or by_form[form][0] != version:
        by_form[form] = version, build()
    return by_form[form][1]


def _checksum(weight: Tensor) -> bytes:
    """Sum each row's bits. A few whole rows show columns that were reordered or negated."""
    bits = torch.atleast_2d(weight.detach()).flatten(1).contiguous()
    size, per_word = bits.element_size(), 8 // bits.element_size()
    fits_words = not (bits.shape[1] % per_word or bits.storage_offset() % per_word)
    bits = bits.view(torch.int64 if fits_words else torch.int32 if size == 4 else torch.int16)
    return torch.cat([bits.sum(dim=1), bits[::WHOLE_ROW_EVERY].flatten()]).numpy().tobytes()
