"""Telling whether weights are those that a calibration was made for, in any precision."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor, nn

from token_adapter.errors import UnsupportedModelError
from token_adapter.hosts.discovery import find_backbone

SAMPLES = 8
_BLOCK = "block "


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Blocks are named by their place, which is the same in whatever module holds the backbone."""
    names = {id(weight): f"{type(model).__name__}.{n}" for n, weight in model.named_parameters()}
    with suppress(UnsupportedModelError):  # an encoder can be calibrated behind a ResNet
        for place, stack in enumerate(find_backbone(model).stages):
            for index, block in enumerate(stack):
                for name, weight in block.named_parameters():
                    names[id(weight)] = f"{_BLOCK}{place}.{index}.{name}"
    return {names[id(weight)]: weight for weight in model.parameters() if weight.numel()}


def signature(weight: Tensor) -> Tensor:
    """Return the rounding of the weight's type, its length, and some of its values."""
    values = weight.detach().flatten()
    some = values[torch.arange(SAMPLES, device=values.device) * len(values) // SAMPLES].float()
    length = torch.linalg.vector_norm(values, dtype=torch.float32)
    return torch.cat(
        [torch.tensor([torch.finfo(weight.dtype).eps]), length[None].cpu(), some.cpu()]
    )


def first_difference(model: nn.Module, signatures: dict[str, Tensor]) -> str | None:
    """Name a weight that differs. Outside the blocks, only weights that both have are compared."""
    weights = named_weights(model)
    if not weights.keys() & signatures.keys():
        return "every weight"
    for name, weight in weights.items():
        if name not in signatures:
            if name.startswith(_BLOCK):
                return name
        elif not weight.is_meta:
            ours, theirs = signature(weight), signatures[name]
            rounding = max(float(ours[0]), float(theirs[0]))
            # Summing in another order moves the length by more than one rounding.
            same_length = torch.allclose(ours[1], theirs[1], max(rounding, 1e-3), 1e-7)
            if not (same_length and torch.allclose(ours[2:], theirs[2:], rounding, 1e-7)):
                return name
    return None
