"""Refusing YAML that would take no end of time or memory, before anything is built from it."""

from __future__ import annotations

from dataclasses import dataclass, field

import yaml

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out


@dataclass
class _Node:
    anchor: str | None = None
    keys: set[str] | None = None  # of a mapping
    values: int = 1
    depth: int = 0
    children: int = field(default=0, init=False)


def check_limits(text: bytes | str) -> None:
    """Also refuse a repeated key, of which YAML would silently keep the last."""
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"it is over {MAX_BYTES:,} bytes")
    stack, anchors = [_Node()], dict[str | None, _Node]()
    for event in yaml.parse(text, yaml.SafeLoader):
        line, parent = event.start_mark.line + 1, stack[-1]
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            stack.append(_Node(event.anchor, set() if is_mapping else None))
            _check_depth(len(stack) - 1, line)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            done, parent = stack.pop(), stack[-1]
        elif isinstance(event, yaml.ScalarEvent):
            done = _Node(event.anchor, depth=-1)
            if parent.keys is not None and parent.children % 2 == 0 and event.value != "<<":
                if event.value in parent.keys:
                    raise yaml.YAMLError(f"line {line} repeats the key {event.value}")
                parent.keys.add(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise yaml.YAMLError(f"the alias in line {line} names no finished value")
            done = anchors[event.anchor]
        else:
            continue
        anchors[done.anchor] = done
        parent.children += 1
        parent.values += done.values
        parent.depth = max(parent.depth, done.depth + 1)
        _check_depth(len(stack) + done.depth, line)
        if parent.values > MAX_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values by line {line}")


def _check_depth(depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise yaml.YAMLError(f"line {line} is nested over {MAX_DEPTH} deep")
