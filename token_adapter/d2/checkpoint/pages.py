"""Reading a memory-mapped checkpoint without keeping all of it in memory beside the model."""

from __future__ import annotations

import ctypes
import mmap
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

BYTES_AT_ONCE = 2**26
_MAPS = Path("/proc/self/smaps")
_MAPPING = re.compile(rb"(?ms)^(\w+)-(\w+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+)")


def one_by_one(weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the items, and hand the pages that were read back to the system's file cache."""
    mappings, held = _unchanged_files(weights), 0
    for key, tensor in weights.items():
        yield key, tensor
        if (held := held + tensor.nbytes) >= BYTES_AT_ONCE:
            held = 0
            for own in mappings:
                start, length = ctypes.c_void_p(own.start), ctypes.c_size_t(len(own))
                ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


def _unchanged_files(weights: Mapping[str, Tensor]) -> list[range]:
    """Return the addresses of the files that the tensors lie in, if no page there was written to.

    Any other memory would lose its contents. Only Linux says which it is.
    """
    if not _MAPS.exists() or sum(one.nbytes for one in weights.values()) < BYTES_AT_ONCE:
        return []
    files = [
        range(int(start, 16), int(end, 16))
        for start, end, inode, written in _MAPPING.findall(_MAPS.read_bytes())
        if int(inode) and not int(written)
    ]
    places = [tensor.data_ptr() for tensor in weights.values()]
    return [own for own in files if any(place in own for place in places)]
