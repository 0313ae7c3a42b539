"""Run the tests that meet other libraries, in environments with other versions of them."""

from __future__ import annotations

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[1]
# What needs no Detectron2, and what does.
HOSTS_AND_PHOTOS = ["tests/hosts/test_hosts.py", "tests/hosts/test_versions.py"]
HOSTS_AND_PHOTOS += ["tests/hosts/test_deformable.py", "tests/patch/test_taps.py"]
HOSTS_AND_PHOTOS += [f"tests/io/test_{name}.py" for name in ("photos", "videos", "lettering")]
HUB_MODELS = ["tests/d2/checkpoint/test_hub.py", "tests/hosts/test_sam2.py"]
HUB_MODELS += [f"tests/projects/test_{name}.py" for name in ("owl_and_sam", "sam2_and_zoom")]
TESTING = ["pytest", "pytest-xdist", "hypothesis"]
SHOW_VERSIONS = (
    "import sys; from importlib.metadata import version; "
    "print(*(f'{name} {version(name)}' for name in sys.argv[1:]), sep=', ')"
)
OPENCV = "opencv-python-headless"
# Detectron2 limits the versions of the first three, and only export uses the others.
HELD_BACK = {"fvcore", "iopath", "omegaconf", "onnx", "onnxruntime", "onnxscript", "protobuf"}


def floors() -> dict[str, str]:
    """Return each library that we import, by its name for pip, with its oldest version."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = sum(project["optional-dependencies"].values(), project["dependencies"])
    checked = runpy.run_path(str(ROOT / "token_adapter/hosts/versions.py"))["FLOORS"]
    hosts = {name: checked[name] for name in ("timm", "torchvision")}
    hosts[OPENCV] = checked["cv2"]
    return hosts | dict(requirement.split(">=") for requirement in listed)


def at_the_floors(prefix: Path, python: str) -> list[str]:
    """Everything at its oldest, from Python on."""
    oldest = floors()
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    (oldest_python,) = re.findall(r'requires-python = ">=(.*)"', project)
    specs = [f"python {oldest_python}.*", f"pytorch {oldest.pop('torch')}.* cpu*", "pip"]
    specs += ["detectron2 * cpu*", "torchvision * cpu*"]
    del oldest["torchvision"]  # conda-forge has only later ones for that Python and torch
    del oldest["onnxruntime"]  # which needs a later Python: the last for this one stands in
    oldest[OPENCV] += ".*"  # its packages have a fourth number
    pins = [f"{name}=={version}" for name, version in oldest.items()]
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "channels": ["conda-forge"],
            "dependencies": [*specs, {"pip": [*pins, *TESTING, "onnxruntime"]}],
        }
        (file := Path(folder, "floors.yml")).write_text(json.dumps(environment), encoding="utf-8")
        _run(python, ROOT / "tools/create_env.py", file, prefix)
    return HOSTS_AND_PHOTOS + HUB_MODELS


def at_the_newest(prefix: Path, python: str) -> list[str]:
    """Whatever pip gets today, over this environment's Detectron2 and the torch that it needs."""
    _run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", prefix)
    _upgrade(prefix, *floors().keys() - HELD_BACK - {"torch", "torchvision"})
    return HOSTS_AND_PHOTOS + HUB_MODELS


def with_the_newest_torch(prefix: Path, python: str) -> list[str]:
    """Whatever pip gets today in an empty environment: 6 GB. No Detectron2 is built for that."""
    _run(python, "-m", "venv", prefix)
    _upgrade(prefix, *floors().keys() - HELD_BACK, *TESTING)
    return HOSTS_AND_PHOTOS


ENVIRONMENTS = {
    "floors": at_the_floors,
    "newest": at_the_newest,
    "newest-torch": with_the_newest_torch,
}


def _upgrade(prefix: Path, *names: str) -> None:
    options = "--quiet", "--no-compile", "--upgrade"
    _run(prefix / "bin/python", "-m", "pip", "install", *options, *sorted(names))


def _run(*words: object) -> None:
    if status := subprocess.call(list(map(str, words)), cwd=ROOT):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ENVIRONMENTS)
    parser.add_argument("--python", default=sys.executable, help="makes the new environments")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("TOKEN_ADAPTER_TEST_DATA", None)  # the tests on real photos take long
    for name in args.names:
        prefix = ROOT / ".versions" / name
        tests = ENVIRONMENTS[name](prefix, args.python)
        python = prefix / "bin/python"
        _run(python, "-c", SHOW_VERSIONS, *sorted(floors().keys() - HELD_BACK))
        _run(python, "-m", "pytest", "--numprocesses", 2, "--dist", "worksteal", *tests)


if __name__ == "__main__":
    main()
