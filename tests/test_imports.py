"""Imports run one way, and the library needs only torch."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import token_adapter
from tests.support.helpers import ROOT

PACKAGE = Path(token_adapter.__file__).parent

# A module may import from its own part and from earlier ones. Parts joined by + share a place.
PARTS = """
    errors ops reduction setting io blocks hosts calibration patch metrics measure study __init__
    sample d2+projects configs cli __main__
""".split()  # noqa: SIM905
PLACES = {name: place for place, part in enumerate(PARTS) for name in part.split("+")}
ROOMS_OF_D2 = "config checkpoint+data modeling evaluation engine study+predict+export __init__"
FLOORS = {name: floor for floor, part in enumerate(ROOMS_OF_D2.split()) for name in part.split("+")}


def modules():
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            yield path.relative_to(PACKAGE).with_suffix("").parts, ast.parse(path.read_text())


def imports():
    """Yield each importing module, and what it imports, with `from a import b` as a.b."""
    for importer, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield importer, (prefix + alias.name).split(".")


def test_imports_run_one_way():
    seen = list(imports())
    assert any(importer[0] == "projects" for importer, _ in seen)
    for importer, (top, *inner) in seen:
        place = PLACES[importer[0]]
        if top == "token_adapter":
            part = inner[0] if inner and inner[0] in PLACES else "__init__"
            assert PLACES[part] <= place, (importer, inner)
        elif top == "detectron2":
            assert place >= PLACES["d2"], importer


def test_imports_run_one_way_between_the_rooms_of_d2():
    crossings = set()
    for importer, (top, *inner) in imports():
        if top == "token_adapter" and inner[:1] == ["d2"] and importer[0] in ("d2", "projects"):
            room = next((name for name in inner[1:2] if name in FLOORS), "__init__")
            if importer[0] == "projects":  # a model knows nothing of what runs it
                assert FLOORS[room] <= FLOORS["modeling"], (importer, inner)
            elif room != importer[1]:
                assert FLOORS[room] < FLOORS[importer[1]], (importer, inner)
                crossings.add((importer[1], room))
    assert len(crossings) > 15
    assert {path.stem for path in (PACKAGE / "d2").glob("*.py")} == {"__init__"}


def test_no_test_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"\btest_\w+", ast.unparse(node)), path


def test_only_a_project_names_a_project():
    for importer, (top, *inner) in imports():
        if top == "token_adapter" and inner[:1] == ["projects"] and importer[0] != "projects":
            assert importer == ("cli", "gpu_check")  # which times MaskDINO


def test_no_modules_import_each_other():
    names = {parts for parts, _ in modules()}
    graph = {name: set() for name in names}
    for importer, (top, *inner) in imports():
        if top == "token_adapter":
            graph[importer] |= {tuple(inner), tuple(inner[:-1])} & names - {importer}
    assert sum(map(len, graph.values())) > 300
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_with_torch_alone_apply_works_and_commands_say_what_to_install():
    script = """
import sys
absent = "detectron2 fvcore timm transformers scipy cv2 yaml tabulate matplotlib tqdm"
sys.modules.update(dict.fromkeys(absent.split()))  # importing these now fails
import torch, token_adapter, token_adapter.cli
from token_adapter.projects.maskdino.swin import Swin
model = token_adapter.apply(Swin(8, (2, 2), (1, 2)), "adaptive", stage=2, l_m=2)
print(model(torch.zeros(1, 3, 64, 64))["res3"].shape[1])
token_adapter.cli.main([sys.argv[1]])
"""
    for command in ("predict", "benchmark"):
        run = subprocess.run(
            [sys.executable, "-c", script, command], capture_output=True, text=True
        )
        assert run.stdout == "16\n"
        assert run.stderr.startswith("error: this needs Detectron2") and "conda-forge" in run.stderr
