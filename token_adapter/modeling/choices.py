"""Refusing a config value that is not among the supported ones."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce
from typing import Any

from detectron2.config import CfgNode

from token_adapter.errors import InputError


def require_choice(cfg: CfgNode, key: str, choices: Collection[Any]) -> None:
    value = reduce(getattr, key.split("."), cfg)
    if value not in choices:
        raise InputError(f"{key} must be {' or '.join(map(str, choices))}, got {value!r}")
