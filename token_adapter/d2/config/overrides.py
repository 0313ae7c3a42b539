"""Merging values into a config, as people really write them, and checking them."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import yaml
from detectron2.config import CfgNode

from token_adapter.d2.config.unknown import describe_unknown, sections_of
from token_adapter.d2.config.yaml_files import check_limits
from token_adapter.errors import InputError

_MAY_BE_NULL = ("MODEL.SWIN.QK_SCALE", "SOLVER.WEIGHT_DECAY_BIAS", "SOLVER.BIAS_LR_FACTOR")
_CLASS_MAP = "DATASETS.CLASS_MAP"  # written as a mapping, and kept as pairs
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings under dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" != _CLASS_MAP:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def pair_up(options: Sequence[Any]) -> list[tuple[str, Any]]:
    """Turn a command line's `KEY value KEY value` into pairs."""
    if len(options) % 2:
        raise InputError(f"overrides come as `KEY value` pairs, got {' '.join(map(str, options))}")
    return list(zip(options[::2], options[1::2], strict=True))


def merge(cfg: CfgNode, pairs: Sequence[tuple[str, Any]], file: object = None) -> None:
    """Set dotted keys, converting each value to the type that its key already has."""
    known = dict(flatten(cfg))
    # A section whose lines were all commented out reads as null.
    sections = sections_of(known)
    pairs = [(key, value) for key, value in pairs if value is not None or key not in sections]
    if unknown := [key for key, _ in pairs if key not in known]:
        raise InputError(describe_unknown(unknown, known, file))
    for key, value in pairs:
        *parents, leaf = key.split(".")
        reduce(getattr, parents, cfg)[leaf] = _convert(key, value, known[key])


def _convert(key: str, given: Any, default: Any) -> Any:
    kind = type(default)
    if kind is str and not isinstance(given, list | tuple):
        # YAML reads a bare `no` as false, and an empty value as null.
        return "no" if given is False else "" if given is None else str(given)
    value = _parse(given) if isinstance(given, str) else given
    if key == _CLASS_MAP:
        return _name_pairs(value)
    if value != value:
        raise InputError(f"{key} is not a number")
    if kind in (list, tuple) and isinstance(value, list | tuple):
        if default and all(type(item) in (int, float) for item in default):
            value = [item if type(item) is int else _convert(key, item, 0.0) for item in value]
            value = [int(x) if type(default[0]) is int and x % 1 == 0 else x for x in value]
        return kind(value)
    if default is None or type(value) is kind or (value is None and key in _MAY_BE_NULL):
        return value
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    raise InputError(f"{key} must be {_KINDS.get(kind, 'a list')}, got {given!r:.100}")


def _name_pairs(value: Any) -> list[list[str]]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value or []
    if not isinstance(pairs, list | tuple) or not all(map(_is_name_pair, pairs)):
        raise InputError(
            f"{_CLASS_MAP} needs names, as in '{{cats: cat, dogs: dog}}', with any such as `no` "
            f"in quotes: got {value!r:.100}"
        )
    return [[str(old), str(new)] for old, new in pairs]


def _is_name_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and [type(n) in (str, int) for n in pair] == [True, True]


def _parse(text: str) -> Any:
    """Read a Python literal, as Detectron2 does, or else YAML."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        try:
            check_limits(text)
            return yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            return text


def require_choice(cfg: CfgNode, key: str, choices: Collection[Any]) -> None:
    value = reduce(getattr, key.split("."), cfg)
    if value not in choices:
        raise InputError(f"{key} must be {' or '.join(map(str, choices))}, got {value!r}")


def with_overrides(cfg: CfgNode, overrides: Mapping[str, Any]) -> CfgNode:
    changed = cfg.clone()
    merge(changed, list(overrides.items()))
    return changed
