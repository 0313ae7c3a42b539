"""Moving tensors between the host and a device, without making the host wait for the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

HOST = "cpu"
ALIGNMENT = 8  # bytes, of the widest dtype


def is_host(device: torch.device) -> bool:
    """Say if values on `device` can be read at no cost, so that shapes may depend on them."""
    return device.type == HOST


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy. One from pageable memory could wait for all that is queued before it."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def candidates(is_wanted: Tensor) -> Tensor:
    """Return the indices (n,) to go on with: the wanted ones on the host, and all on a device."""
    if is_host(is_wanted.device):
        return is_wanted.nonzero()[:, 0]
    return torch.arange(len(is_wanted), device=is_wanted.device)


def pack_bits(masks: Tensor) -> Tensor:
    """Pack boolean (..., W) into bytes (..., ceil(W / 8)), as `np.packbits` does."""
    if is_host(masks.device):
        return torch.from_numpy(np.packbits(masks.numpy(), axis=-1))
    padded = F.pad(masks.view(torch.uint8), (0, -masks.shape[-1] % 8))
    return (padded.unflatten(-1, (-1, 8)) << _shifts(masks.device)).sum(-1, dtype=torch.uint8)


def unpack_bits(bits: Tensor, width: int) -> Tensor:
    """Undo `pack_bits`."""
    if is_host(bits.device):
        return torch.from_numpy(np.unpackbits(bits.numpy(), axis=-1, count=width).view(bool))
    return (bits[..., None] >> _shifts(bits.device) & 1).flatten(-2)[..., :width].bool()


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(7, -1, -1, dtype=torch.uint8, device=device)


class HostCopy:
    """Named tensors on their way to the host, in one copy. It holds none of the device's memory."""

    def __init__(self, groups: Sequence[Mapping[str, Tensor]], device: torch.device) -> None:
        self._arrival = None
        self._groups = [dict(group) for group in groups]
        on_device = [
            (group, name, tensor)
            for group in self._groups
            for name, tensor in group.items()
            if not is_host(tensor.device)
        ]
        if not on_device:
            return
        pieces = [_aligned_bytes(tensor) for _, _, tensor in on_device]
        joined, is_cuda = torch.cat(pieces), device.type == "cuda"
        buffer = torch.empty(len(joined), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        buffer.copy_(joined, non_blocking=is_cuda)
        if is_cuda:
            self._arrival = torch.cuda.Event(blocking=True)
            self._arrival.record(torch.cuda.current_stream(device))
        slots = buffer.split([len(piece) for piece in pieces])
        for (group, name, tensor), slot in zip(on_device, slots, strict=True):
            group[name] = slot.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)

    def wait(self) -> list[dict[str, Tensor]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._groups


def _aligned_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return F.pad(flat, (0, -len(flat) % ALIGNMENT))
