"""The hardware and versions that belong beside every timing."""

from __future__ import annotations

import platform
import re
from pathlib import Path
from typing import Any

import torch

from token_adapter.ops.backend import implementations_used


def describe_environment(device: str | torch.device) -> dict[str, Any]:
    if torch.device(device).type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})"
        threads = torch.get_num_threads()
        hardware += f", {threads} threads" if threads > 1 else ", 1 thread"
    return {
        "device": str(device),
        "processor": _processor(),
        "hardware": hardware,
        "torch": str(torch.__version__),
        "implementations": implementations_used(),
    }


def _processor() -> str:
    """Return the processor's model where the system names it, and otherwise its architecture."""
    listing = Path("/proc/cpuinfo")
    named = listing.exists() and re.search(r"^model name\s*: (.+)$", listing.read_text(), re.M)
    return named[1].strip() if named else f"{platform.machine()} CPU"
