"""Imports run one way, and the library needs only torch."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import token_adapter

PACKAGE = Path(token_adapter.__file__).parent

# A module may import from its own part and from earlier ones. Parts joined by + share a place.
PARTS = """
    errors files ops reduction+settings hosts setting_file patching inspection compiling
    calibrating measure accelerating saving __init__
    photos label_images sample pictures exporting study
    modeling projects d2 configs cli __main__ released
""".split()  # noqa: SIM905
PLACES = {name: place for place, part in enumerate(PARTS) for name in part.split("+")}
TORCH_ONLY = PLACES["__init__"]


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
        if top == "token_adapter" and (importer, inner) != (("__init__",), ["released"]):
            part = inner[0] if inner and inner[0] in PLACES else "__init__"
            assert PLACES[part] <= place, (importer, inner)
        elif top == "detectron2":
            assert place >= PLACES["modeling"], importer
        elif top == "fvcore" and place <= TORCH_ONLY:
            assert importer == ("measure", "flops")  # which `import token_adapter` does not load
        elif place <= TORCH_ONLY and top != "token_adapter":
            assert top in {*sys.stdlib_module_names, "torch", "triton", "safetensors"}, (
                importer,
                top,
            )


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
absent = "detectron2 fvcore timm transformers scipy cv2 PIL yaml tabulate hotcoco matplotlib"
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
