"""The opt-in for configs and checkpoints that run code.

It is an environment variable, because a config key would let a file vouch for itself.
"""

from __future__ import annotations

import os

VARIABLE = "TOKEN_ADAPTER_TRUST_FILES"
HINT = f"if you trust the file, set {VARIABLE}=1"


def files_are_trusted() -> bool:
    return os.environ.get(VARIABLE) == "1"
