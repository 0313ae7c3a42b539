"""Reading Detectron2's YAML files without running their code, in bounded time and memory."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from token_adapter.errors import InputError

MAX_FILES = 64  # in one config, counting a base each time that it is named

# The one expression that the official ADE20K and Cityscapes configs pass to `eval`.
_SIZE_LIST = re.compile(r"\[int\(x \* ([\d.]+) \* (\d+)\) for x in range\((\d{1,3}), (\d{1,3})\)\]")
MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out
# Not a config key, which would let a file vouch for itself.
VARIABLE = "TOKEN_ADAPTER_TRUST_FILES"
HINT = f"if you trust the file, set {VARIABLE}=1"


def _lossless_scalar(loader: Any, node: yaml.ScalarNode) -> Any:
    """Read a number or a boolean only where `str` gives its text back.

    The rest stays text, for its key to decide: YAML would make 8 of `010` and 969 of `16:9`.
    """
    values: list[Any] = [True, False]
    for number in (int, float):
        with suppress(ValueError):
            values.append(number(node.value))
    return next((value for value in values if str(value) == node.value), node.value)


def _size_list(loader: Any, node: yaml.SequenceNode) -> list[int]:
    expression = " ".join(map(str, loader.construct_sequence(node)))
    match = _SIZE_LIST.fullmatch(expression)
    if match is None:
        raise yaml.constructor.ConstructorError(problem=f"configs cannot run code: {expression}")
    return [int(x * float(match[1]) * int(match[2])) for x in range(int(match[3]), int(match[4]))]


def parse_config_text(text: bytes | str) -> Any:
    _check_limits(text)
    base = yaml.UnsafeLoader if files_are_trusted() else yaml.SafeLoader
    loader = type("Loader", (base,), {})  # constructors belong to a class
    scalars = "int", "float", "bool", "timestamp", "value"
    constructors: dict[str, Any] = dict.fromkeys(scalars, _lossless_scalar)
    if not files_are_trusted():  # the two Python tags that official files use
        constructors["python/object/apply:eval"] = _size_list
        constructors["python/tuple"] = yaml.FullLoader.construct_python_tuple
    for tag, constructor in constructors.items():
        yaml.add_constructor(f"tag:yaml.org,2002:{tag}", constructor, loader)
    return yaml.load(text, loader)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read one of the package's own files, whose values have YAML's types."""
    return yaml.safe_load(path.read_bytes())


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = parse_config_text(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    except yaml.constructor.ConstructorError as error:
        raise InputError(f"cannot read the config {path}: {error.problem}; {HINT}") from error
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"cannot read the config {path}: line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"cannot read the config {path}: {cause}") from error
    if not isinstance(values, dict):
        raise InputError(f"the config {path} holds no `KEY: value` lines")
    return values


def read_with_bases(path: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Read a file and those that its `_BASE_` names, in the order in which they apply."""
    layers: list[tuple[Path, dict[str, Any]]] = []
    waiting = [path]
    while waiting:
        if len(layers) == MAX_FILES:
            raise InputError(f"the config {path} has over {MAX_FILES} files, or a cycle of _BASE_")
        values = read_config_file(file := waiting.pop())
        layers.insert(0, (file, values))
        bases = values.pop("_BASE_", None) or []
        for base in bases if isinstance(bases, list) else [bases]:
            waiting.append(file.parent / Path(str(base)).expanduser())
    return layers


def _check_limits(text: bytes | str) -> None:
    """Also refuse a repeated key, of which YAML would silently keep the last."""
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"it is over {MAX_BYTES:,} bytes")
    too_deep = yaml.YAMLError(f"it is nested over {MAX_DEPTH} deep")
    try:
        nodes = [(yaml.compose(text, yaml.SafeLoader), 0)]
    except RecursionError:
        raise too_deep from None
    for node, depth in nodes:  # the list grows, and has an aliased value once for each alias
        if depth > MAX_DEPTH:
            raise too_deep
        if len(nodes) > MAX_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            nodes += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            nodes += [(part, depth + 1) for pair in node.value for part in pair]
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen and key.value != "<<":
                    line = key.start_mark.line + 1
                    raise yaml.YAMLError(f"line {line} repeats the key {key.value}")
                seen.add(key.value)


def files_are_trusted() -> bool:
    return os.environ.get(VARIABLE) == "1"
