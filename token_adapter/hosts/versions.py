"""The floors of the libraries that users install themselves, where pip cannot see to them."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from packaging.version import Version

FLOORS = {
    "cv2": "4.8",
    "detectron2": "0.6",
    "timm": "1.0.15",
    "torchvision": "0.22",
    "transformers": "5.9",
}


COMPILING_TORCH = "2.10"  # the first that is known to take our blocks as one graph
_NAMES = {"cv2": "OpenCV", "detectron2": "Detectron2"}


def too_old(library: str) -> str | None:
    """Say what is needed, if the imported `library` is below its floor."""
    if library not in FLOORS:
        return None
    installed = sys.modules[library].__version__
    if Version(installed).release >= Version(FLOORS[library]).release:
        return None
    name = _NAMES.get(library, library)
    return f"this needs {name} {FLOORS[library]} or later, but {installed} is installed"


def require_library(library: str, advice: str, *parts: str) -> ModuleType:
    """Import `library` and its `parts`. One that is too old, or broken, counts as absent."""
    name = _NAMES.get(library, library)
    if find_spec(library) is None:
        raise ModuleNotFoundError(f"this needs {name}. {advice}.", name=library)
    try:
        module = import_module(library)
        fault = too_old(library)
        for part in () if fault else parts:
            import_module(f"{library}.{part}")
    except (ImportError, AttributeError) as error:  # as when it was built for other versions
        cause = str(error).strip().partition("\n")[0]
        raise ModuleNotFoundError(
            f"{name} does not import beside the other packages here ({cause}). {advice}.",
            name=library,
        ) from error
    if fault:
        raise ModuleNotFoundError(f"{fault}. {advice}.", name=library)
    return module
