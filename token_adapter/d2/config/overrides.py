"""Merging values into a config, as people really write them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import reduce
from typing import Any

import yaml
from detectron2.config import CfgNode

from token_adapter.errors import InputError

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings under dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def pair_up(options: Sequence[Any]) -> list[tuple[str, Any]]:
    """Turn a command line's `KEY value KEY value` into pairs."""
    if len(options) % 2:
        raise InputError(f"overrides come as `KEY value` pairs, got {' '.join(map(str, options))}")
    return list(zip(options[::2], options[1::2], strict=True))


def merge(cfg: CfgNode, pairs: Sequence[tuple[str, Any]]) -> None:
    """Set dotted keys, converting each value to the type that its key already has."""
    known = dict(flatten(cfg))
    for key, value in pairs:
        if key not in known:
            nearest = get_close_matches(key.upper(), known, n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise InputError(f"unknown config key {key}{hint}")
        *parents, leaf = key.split(".")
        reduce(getattr, parents, cfg)[leaf] = _convert(key, value, known[key])


def _convert(key: str, given: Any, default: Any) -> Any:
    kind = type(default)
    if kind is str and not isinstance(given, list | tuple):
        # YAML reads a bare `no` as false, and an empty value as null.
        return "no" if given is False else "" if given is None else str(given)
    value = _parse(given) if isinstance(given, str) else given
    if default is None or type(value) is kind or (value is None and kind is float):
        return value
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind in (list, tuple) and isinstance(value, list | tuple):
        return kind(value)
    raise InputError(f"{key} must be {_KINDS.get(kind, 'a list')}, got {given!r}")


def _parse(text: str) -> Any:
    """Read a Python literal, as Detectron2 does, or else YAML."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            return text
