"""Keeps the import paths of released functions and classes working. Nothing else imports this.

A released module that is gone is the module that took its place in `MOVED`. A name that a module
has lost is found there too, or in this folder: `study_trial.py` serves `study.trial`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX = "token_adapter."
MOVED = {
    "d2.checkpoint_files": "d2.checkpoints.files",
    "d2.coco_format": "d2.data.coco_format",
    "d2.coco_labels": "d2.data.coco_labels",
    "d2.config": "d2.config.loading",
    "d2.datasets": "d2.data.datasets",
    "d2.evaluation": "d2.evaluation.running",
    "d2.evaluators": "d2.evaluation.evaluators",
    "d2.hook": "modeling.hook",
    "d2.inputs": "modeling.inputs",
    "d2.journal": "d2.evaluation.journal",
    "d2.meta_arch": "modeling.meta_arch",
    "d2.overrides": "d2.config.overrides",
    "d2.own_data": "d2.data.own_data",
    "d2.pretrained": "d2.checkpoints.pretrained",
    "d2.sample_data": "d2.data.sample_data",
    "d2.semantic_data": "d2.data.semantic_data",
    "d2.trust": "d2.config.trust",
    "d2.weights": "d2.checkpoints.weights",
    "d2.yaml_files": "d2.config.yaml_files",
    "hosts.libraries.host": "hosts.host",
    "reduction.rows": "ops.rows",
}
_WRAPPERS = {path.stem for path in Path(__file__).parent.glob("*.py")} - {"__init__"}


def _homes(module: str) -> list[str]:
    """List where the released names of `module` are now."""
    path = module.removeprefix(PREFIX)
    wrapper = path.replace(".", "_")
    homes = [f"{__name__}.{wrapper}"] * (wrapper in _WRAPPERS)
    return homes + ([PREFIX + MOVED[path]] if path in MOVED else [])


def _released_name(module: str, name: str) -> Any:
    package = vars(sys.modules[module]).get("__path__", [])
    is_submodule = any(Path(folder, f"{name}.py").exists() for folder in package)
    if not (name.startswith("_") or is_submodule):
        for home in map(import_module, _homes(module)):
            if hasattr(home, name):
                return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _add_released_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_released_name, module.__name__)


class _Extended(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_released_names(module)


class _Gone(Loader):
    def exec_module(self, module: ModuleType) -> None:
        homes = _homes(module.__name__)
        if len(homes) == 1:
            sys.modules[module.__name__] = import_module(homes[0])
        else:
            _add_released_names(module)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (name.startswith(PREFIX) and _homes(name)):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Gone())
        spec.loader = _Extended(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
