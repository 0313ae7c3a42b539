"""Imports run one way, and the library needs only torch."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import token_adapter

PACKAGE = Path(token_adapter.__file__).parent

# A module may import from its own layer and from earlier ones.
LAYERS = [
    {"errors", "files", "settings"},
    {"ops", "reduction"},
    {"hosts"},
    {"patching", "inspection", "compiling", "__init__"},
    {"projects"},
    {"measure", "exporting", "photos", "label_images", "sample", "pictures"},
    {"d2", "configs"},
    {"study"},
    {"cli", "__main__"},
]
TORCH_ONLY = 4  # the layers before this one
GLUE = {"meta_arch", "from_config"}  # the files of a project that belong to d2


def layer(parts):
    name = "d2" if parts[0] == "projects" and parts[-1] in GLUE else parts[0]
    return next(index for index, names in enumerate(LAYERS) if name in names)


def imports():
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for name in (
                        [node.module]
                        if isinstance(node, ast.ImportFrom)
                        else [a.name for a in node.names]
                    ):
                        yield path.relative_to(PACKAGE).with_suffix("").parts, name.split(".")


def test_imports_run_one_way():
    seen = list(imports())
    assert any(importer[0] == "projects" for importer, _ in seen)
    for importer, (top, *inner) in seen:
        if top == "token_adapter":
            assert layer(inner or ["__init__"]) <= layer(importer), (importer, inner)
        elif top == "detectron2":
            assert layer(importer) >= layer(["d2"]), importer
        elif layer(importer) < TORCH_ONLY:
            assert top in {*sys.stdlib_module_names, "torch", "triton"}, (importer, top)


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
