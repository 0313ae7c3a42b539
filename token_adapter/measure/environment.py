"""The hardware and versions that belong beside every timing."""

from __future__ import annotations

import platform
from typing import Any

import torch

from token_adapter.ops.backend import implementations_used


def describe_environment(device: str | torch.device) -> dict[str, Any]:
    if torch.device(device).type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
        hardware += f", {torch.get_num_threads()} threads"
    return {
        "device": str(device),
        "hardware": hardware,
        "torch": str(torch.__version__),
        "implementations": implementations_used(),
    }
