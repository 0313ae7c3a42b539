"""Triton kernels. They are imported only when one is about to run."""

import os
import sys
from pathlib import Path

import triton


def _find_assembler() -> None:
    """conda-forge's Triton has no `ptxas` of its own, and finds conda's only once activated."""
    bundled = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    installed = Path(sys.prefix, "bin/ptxas")
    if installed.exists() and not bundled.exists():
        for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
            os.environ.setdefault(variable, str(installed))


_find_assembler()
