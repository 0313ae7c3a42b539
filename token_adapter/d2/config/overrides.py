"""Merging values into a config, each read as its key's type, and checking its keys."""

from __future__ import annotations

import ast
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from token_adapter.d2.config.yaml_files import parse_config_text, read_yaml
from token_adapter.errors import InputError
from token_adapter.io.urls import hide_secrets, hide_url
from token_adapter.setting import SECTION

UNUSED_KEYS = Path(__file__).with_name("unused_keys.yaml")
MAX_NAMED = 4  # unknown keys in a message
_NULLABLE = "MODEL.SWIN.QK_SCALE", "SOLVER.WEIGHT_DECAY_BIAS", "SOLVER.BIAS_LR_FACTOR"
_CLASSES, _CLASS_MAP = "MODEL.CLASSES", "DATASETS.CLASS_MAP"  # may be written as mappings
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings under dotted keys."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value and isinstance(value, Mapping) and key not in (_CLASSES, _CLASS_MAP):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def pair_up(options: Sequence[Any]) -> dict[str, Any]:
    """Read a command line's `KEY value KEY value`."""
    if len(options) % 2:
        words = " ".join(hide_url(str(option)) for option in options)
        raise InputError(f"overrides come as `KEY value` pairs, got {hide_secrets(words)}")
    return dict(zip(map(str, options[::2]), options[1::2], strict=True))


def merge(cfg: CfgNode, values: Mapping[str, Any], file: object = None) -> None:
    """Set dotted keys, converting each value to the type that its key already has."""
    current = dict(flatten(cfg))
    sections = {key[:end] for key in current for end, letter in enumerate(key) if letter == "."}
    # A section whose lines were all commented out reads as null.
    keys = [key for key in values if key not in sections or values[key] not in (None, {})]
    if unknown := [key for key in keys if key not in current]:
        raise _unknown_keys_error(unknown, current, file)
    for key in keys:
        section, _, name = key.rpartition(".")
        node = attrgetter(section)(cfg) if section else cfg
        node[name] = _read_value(key, values[key], current)


def with_overrides(cfg: CfgNode, overrides: Mapping[str, Any]) -> CfgNode:
    changed = cfg.clone()
    merge(changed, overrides)
    return changed


def require_choice(cfg: CfgNode, key: str, choices: Collection[Any]) -> None:
    if (value := attrgetter(key)(cfg)) not in choices:
        raise InputError(f"{key} must be {' or '.join(map(str, choices))}, got {value!r}")


def refuse_unused_keys(cfg: CfgNode, keys: Collection[str]) -> None:
    table, model = read_yaml(UNUSED_KEYS), cfg.MODEL.META_ARCHITECTURE
    if model not in table:  # another library's model may read any key
        return
    choices = cfg.MODEL.BACKBONE.NAME, cfg.INPUT.DATASET_MAPPER_NAME, cfg.SOLVER.OPTIMIZER
    for choice in (model, *choices, "every model of ours"):
        for key in keys:
            matches = [glob for glob in table.get(choice, ()) if fnmatchcase(key, glob.lstrip("!"))]
            if not matches or matches[-1].startswith("!"):
                continue
            if choice == "TokenAdapterOnnx":
                raise InputError(
                    f"an ONNX file's setting, input size and {key} are fixed: export it again"
                )
            raise InputError(f"{key} has no effect with {choice}: remove it")


def refuse_span_without_blocks(cfg: CfgNode, keys: Collection[str]) -> None:
    """`keys` are those that were set. An explicit L_M of 0 turns a span off on purpose."""
    section = cfg.MODEL.TOKEN_ADAPTER
    if section.L_M or section.MORE_SPANS or f"{SECTION}.L_M" in keys:
        return
    working = {"ENCODER_R", "MORE_SPANS", *(["METHOD"] if section.ENCODER_R else [])}
    if idle := [name for name in section if f"{SECTION}.{name}" in keys and name not in working]:
        raise InputError(
            f"{SECTION}.{idle[0]} reduces nothing without {SECTION}.L_M, the number of blocks"
        )


def _unknown_keys_error(unknown: list[str], known: Collection[str], file: object) -> InputError:
    names = ", ".join(unknown[:MAX_NAMED])
    if len(unknown) > MAX_NAMED:
        names += f" and {len(unknown) - MAX_NAMED} more"
    message = f"unknown config {'keys' if unknown[1:] else 'key'} {hide_secrets(names)}"
    if file:
        message += f" in {file}"
    if close := get_close_matches(unknown[0].upper(), map(str.upper, known), n=1, cutoff=0.85):
        message += f"; did you mean {next(key for key in known if key.upper() == close[0])}?"
    return InputError(message)


def _read_value(key: str, value: Any, current: Mapping[str, Any]) -> Any:
    example = current[key]
    if key in _NULLABLE:
        return None if value in (None, "None", "null") else _scalar(key, value, float)
    if not isinstance(example, list | tuple):
        return _scalar(key, value, type(example))
    if isinstance(value, str):
        value = _parse_collection(value)
    if key == _CLASS_MAP:
        return _name_pairs(value or [])
    if key == _CLASSES and isinstance(value, Mapping):
        ids = {_scalar(f"an id in {key}", number, int): name for number, name in value.items()}
        value = [{"id": number, "name": ids[number]} for number in sorted(ids)]
    if not isinstance(value, list | tuple):
        raise InputError(f"{key} must be a list, got {hide_secrets(repr(value)):.100}")
    if key == _CLASSES:
        return [_class_name(entry) for entry in value]
    if key == f"{SECTION}.MORE_SPANS":
        return [_span_entry(entry, current) for entry in value]
    if example and type(example[0]) in _TYPE_NAMES:
        value = [_scalar(key, item, type(example[0])) for item in value]
    return type(example)(value)


def _scalar(key: str, value: Any, wanted: type) -> Any:
    if wanted is str and not isinstance(value, list | tuple | Mapping):
        text = "" if value is None else hide_url(str(value))
        return str(Path(text).expanduser()) if text.startswith("~/") else text
    if wanted is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if wanted in (int, float) and not isinstance(value, bool):
        with suppress(ValueError, TypeError, OverflowError):
            number = float(str(value).replace(".inf", "inf"))  # as YAML spells it
            if wanted is float and not math.isnan(number):
                return number
            if number.is_integer():
                return int(value) if str(value).isdigit() else int(number)
    if wanted not in _TYPE_NAMES:  # a key that the user's own code added
        return value
    raise InputError(f"{key} must be {_TYPE_NAMES[wanted]}, got {hide_secrets(repr(value)):.100}")


def _parse_collection(text: str) -> Any:
    """Read YAML, or else Python, as which Detectron2's configs write their tuples."""
    if "(" in text:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text)
    with suppress(yaml.YAMLError, ValueError):
        return parse_config_text(text)
    return text


def _class_name(value: Any) -> Any:
    """Undo YAML's reading of a name that looks like a number, a boolean or null."""
    if value is None:
        return "null"
    return str(value) if isinstance(value, int | float) else value


def _span_entry(entry: Any, current: Mapping[str, Any]) -> Any:
    """A span's keys have the types that they have in the section. `Span` refuses any others."""
    if not isinstance(entry, Mapping):
        return entry
    types = {name: type(current.get(f"{SECTION}.{name}".upper())) for name in entry}
    return {name: _scalar(f"{name} in MORE_SPANS", entry[name], types[name]) for name in entry}


def _name_pairs(value: Any) -> list[list[str]]:
    with suppress(ValueError, TypeError):
        pairs = [[str(old), _class_name(new)] for old, new in dict(value).items()]
        if all(isinstance(new, str) for _, new in pairs):
            return pairs
    raise InputError(f"{_CLASS_MAP} needs names, as in '{{cats: cat}}': got {value!r:.100}")
