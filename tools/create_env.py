"""Create or update a conda environment on a machine that has only Python and pip.

The solver is the py-rattler library, so the result is the same with or without a conda tool.
"""

from __future__ import annotations

import argparse
import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

SOLVER_PACKAGES = ["py-rattler==0.30.0", "pyyaml>=6,<7"]
# PyPI's builds of these have CUDA, and bring its libraries. Detectron2 stays conda-forge's CPU
# build, since we call none of its CUDA operations.
CUDA_WHEELS = {"pytorch": "torch", "torchvision": "torchvision"}
CPU_BUILDS = {*CUDA_WHEELS, "libtorch", "torchvision-extra-decoders"}


async def create(environment_file: Path, prefix: Path, cuda: bool) -> None:
    import rattler
    import yaml
    from rattler.exceptions import SolverError

    environment = yaml.safe_load(environment_file.read_text(encoding="utf-8"))
    *specs, from_pip = environment["dependencies"]
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    try:
        records = await rattler.solve(
            environment["channels"],
            [*specs, "gcc"] if cuda else specs,
            virtual_packages=machine,
        )
    except SolverError as error:
        cause = " ".join(str(error).split())
        sys.exit(f"error: cannot create the environment of {environment_file}: {cause:.300}")
    wheels = from_pip["pip"]
    if cuda:
        versions = {record.name.normalized: record.version for record in records}
        wheels += [f"{wheel}=={versions[name]}" for name, wheel in CUDA_WHEELS.items()]
        records = [record for record in records if record.name.normalized not in CPU_BUILDS]
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())
    pip_install(str(prefix / "bin/python"), *wheels)
    prefer_own_cpp_library(prefix)
    if cuda:
        offer_own_compiler(prefix)


def prefer_own_cpp_library(prefix: Path) -> None:
    """Have Python load the environment's libstdc++ as it starts.

    A wheel such as onnxruntime's would load the system's, which can be too old for torch.
    """
    library = prefix / "lib/libstdc++.so.6"
    if library.exists():
        run_at_start(prefix, "own-libstdcxx", f"import ctypes; ctypes.CDLL({str(library)!a})")


def offer_own_compiler(prefix: Path) -> None:
    """Triton builds its launchers with $CC, and an environment that is not activated has none."""
    line = f"import os; os.environ.setdefault('CC', {str(prefix / 'bin/gcc')!a})"
    run_at_start(prefix, "own-compiler", line)


def run_at_start(prefix: Path, name: str, line: str) -> None:
    for folder in prefix.glob("lib/python3.*/site-packages"):
        (folder / f"{name}.pth").write_text(f"{line}\n", encoding="ascii")


def pip_install(python: str, *arguments: str) -> None:
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--cuda", action="store_true", help="take CUDA builds, not CPU ones")
    args = parser.parse_args()
    print(f"Installing {args.environment_file} into {args.prefix}", flush=True)
    with tempfile.TemporaryDirectory() as solver:
        pip_install(sys.executable, "--target", solver, *SOLVER_PACKAGES)
        sys.path.insert(0, solver)
        asyncio.run(create(args.environment_file, args.prefix.resolve(), args.cuda))


if __name__ == "__main__":
    main()
