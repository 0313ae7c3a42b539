"""Each kernel is compared with PyTorch on a small input, once, before it is trusted."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from token_adapter.ops import backend

logger = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

# Takes the arguments that select a compiled form, and returns its result and PyTorch's.
Probe = Callable[..., tuple[Tensor, Tensor]]

_verdicts: dict[Hashable, bool] = {}


def deviation(probe: Probe, *form: Hashable) -> float:
    """Return the kernel's largest error, relative to the largest value."""
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        actual, expected = probe(*form)
    return float((actual.float() - expected).abs().max() / expected.abs().max())


def uses_kernel(name: str, probe: Probe, tensor: Tensor, *form: Hashable) -> bool:
    """Whether the operation `name` runs on `tensor` by its kernel. The choice is logged."""
    chosen = backend.wants_triton(tensor) and passes(name, probe, *form)
    backend.note(name, "Triton" if chosen else "PyTorch")
    return chosen


@torch.compiler.assume_constant_result
def passes(name: str, probe: Probe, dtype: torch.dtype, *form: Hashable) -> bool:
    if torch.device("meta") in form:  # nothing runs there
        return True
    key = name, dtype, *form
    if key not in _verdicts:
        try:
            error = deviation(probe, dtype, *form)
            fault = "" if error <= TOLERANCES[dtype] else f"differs from PyTorch by {error:.1e}"
        except Exception as failure:  # a compiler or a driver can fail in any way
            fault = f"cannot run ({failure!r})"
        if fault:
            logger.warning(
                "THE TRITON KERNEL FOR %s IS SWITCHED OFF: it %s, with %s. The slower PyTorch "
                "implementation runs in its place. Please report this.",
                name.upper(),
                fault,
                key[1:],
            )
        _verdicts[key] = not fault
    return _verdicts[key]


def random_source(device: torch.device) -> Callable[..., Tensor]:
    """Return a seeded `randn` that leaves torch's global generator alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator).to(device)
