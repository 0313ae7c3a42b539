"""Reading Detectron2's YAML files without running any code that they hold."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from token_adapter.d2.config.trust import HINT, files_are_trusted
from token_adapter.d2.config.yaml_limits import MAX_BYTES, check_limits
from token_adapter.errors import InputError

MAX_FILES = 64  # in one config, counting a base each time that it is named

# The one expression that the official ADE20K and Cityscapes configs pass to `eval`.
_SIZE_LIST = re.compile(r"\[int\(x \* ([\d.]+) \* (\d+)\) for x in range\((\d{1,3}), (\d{1,3})\)\]")


class _Loader(yaml.SafeLoader):
    """The safe loader, with the two Python tags that official files use."""


def _size_list(loader: _Loader, node: yaml.SequenceNode) -> list[int]:
    expression = " ".join(map(str, loader.construct_sequence(node)))
    match = _SIZE_LIST.fullmatch(expression)
    if match is None:
        raise yaml.constructor.ConstructorError(problem=f"configs cannot run code: {expression}")
    return [int(x * float(match[1]) * int(match[2])) for x in range(int(match[3]), int(match[4]))]


def _tuple(loader: _Loader, node: yaml.SequenceNode) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node))


_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _size_list)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            check_limits(text := file.read(MAX_BYTES + 1))
        values = yaml.load(text, yaml.UnsafeLoader if files_are_trusted() else _Loader)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    except yaml.constructor.ConstructorError as error:
        raise InputError(f"cannot read the config {path}: {error.problem}; {HINT}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"cannot read the config {path}: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(values, dict):
        raise InputError(f"the config {path} holds no `KEY: value` lines")
    return values


def read_with_bases(
    path: Path, children: tuple[Path, ...] = ()
) -> list[tuple[Path, dict[str, Any]]]:
    """Read a file and those that its `_BASE_` names, in the order in which they apply."""
    layers: list[tuple[Path, dict[str, Any]]] = []

    def add(file: Path, children: tuple[Path, ...]) -> None:
        if file.resolve() in children:
            raise InputError(f"the config {file} is its own _BASE_")
        if len(layers) + len(children) >= MAX_FILES:
            raise InputError(f"the config {path} has over {MAX_FILES} files with its _BASE_ files")
        values = read_yaml(file)
        bases = values.pop("_BASE_", None) or []
        for base in bases if isinstance(bases, list) else [bases]:
            add(file.parent / Path(str(base)).expanduser(), (*children, file.resolve()))
        layers.append((file, values))

    add(path, children)
    return layers
