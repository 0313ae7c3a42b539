"""Every library that we import has a floor, and one below it is refused by name."""

import ast
import re
import sys
from unittest import mock

import pytest
import timm
import transformers

import token_adapter
from tests.support.helpers import ROOT
from tests.support.libraries import VITS
from token_adapter.hosts.versions import FLOORS, require_library

PIP_NAMES = {
    "PIL": "pillow",
    "yaml": "pyyaml",
    "google": "protobuf",
    "pillow_avif": "pillow_avif_plugin",
}
WITH_TORCH = {"triton"}  # whose version torch chooses


def declared():
    text = (ROOT / "pyproject.toml").read_text()
    pairs = re.findall(r'"([\w-]+)>=([\w.]+)"', text)
    return {name.replace("-", "_"): version for name, version in pairs}


def test_everything_that_is_imported_has_a_floor():
    imported = set()
    for path in [*ROOT.glob("token_adapter/**/*.py"), *ROOT.glob("projects/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    others = imported - sys.stdlib_module_names - {"token_adapter", *FLOORS, *WITH_TORCH}
    assert "numpy" in others
    assert {PIP_NAMES.get(name, name) for name in others} <= declared().keys()
    assert declared()["transformers"] == FLOORS["transformers"]


@pytest.mark.parametrize(
    "library, name, old", [(transformers, "OWL-ViT", "5.0.0"), (timm, "timm ViT", "0.9.16")]
)
def test_a_host_below_its_floor_is_refused_by_name(library, name, old, monkeypatch):
    model, library = VITS[name][0](), library.__name__
    monkeypatch.setattr(sys.modules[library], "__version__", old)
    with pytest.raises(token_adapter.UnsupportedModelError, match=f"needs {library} .* {old} is"):
        token_adapter.apply(model, l_m=2)
    monkeypatch.setattr(sys.modules[library], "__version__", f"{FLOORS[library]}.0.dev0")
    token_adapter.apply(model, l_m=2)


@pytest.mark.parametrize(
    "source, cause",
    [
        (None, "this needs OpenCV. Get it"),
        ("__version__ = '4.5.5'", "needs OpenCV 4.8 or later, but 4.5.5 is installed. Get it"),
        ("import sys; sys.script", "OpenCV does not import.*no attribute 'script'.* Get it"),
    ],
)
def test_an_absent_old_or_broken_library_gets_one_line(tmp_path, monkeypatch, source, cause):
    if source:
        (tmp_path / "cv2.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with mock.patch.dict(sys.modules), pytest.raises(ModuleNotFoundError, match=cause):
        sys.modules.pop("cv2", None)
        require_library("cv2", "Get it")
