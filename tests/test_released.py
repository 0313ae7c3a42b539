"""Programs written against the release keep working."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

LINES = Path(__file__).with_name("released.txt").read_text().splitlines()[1:]


def check(line):
    module, name, arguments = re.fullmatch(r"(\S+) ?([\w.]*)(?:\((.*)\))?", line).groups()
    found = reduce(getattr, filter(None, name.split(".")), import_module(module))
    if arguments is None:
        return
    signature = inspect.signature(found)
    now = [p for p in signature.parameters.values() if p.name != "self"]
    positional = [word.strip("=") for word in arguments.split() if word[0] != "*"]
    assert [p.name for p in now[: len(positional)]] == positional
    for word in arguments.split():
        parameter = signature.parameters[word.strip("*=")]
        assert word[-1] != "=" or parameter.default is not parameter.empty
    if "*" not in arguments:  # keyword-only dataclasses also inherit fields
        variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        assert all(p.default is not p.empty or p.kind in variadic for p in now[len(positional) :])


def test_every_released_name_keeps_its_path_and_its_arguments():
    broken = []
    for line in LINES:
        try:
            check(line)
        except (AssertionError, AttributeError, ImportError, KeyError) as error:
            broken.append(f"{line}: {error!r}")
    assert len(LINES) > 500 and not broken, "\n".join(broken)
