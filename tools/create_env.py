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


async def create(environment_file: Path, prefix: Path) -> None:
    import rattler
    import yaml

    environment = yaml.safe_load(environment_file.read_text(encoding="utf-8"))
    records = await rattler.solve(
        environment["channels"],
        environment["dependencies"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path)
    args = parser.parse_args()
    print(f"Installing {args.environment_file} into {args.prefix}", flush=True)
    with tempfile.TemporaryDirectory() as solver:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", solver]
        subprocess.run([*pip, *SOLVER_PACKAGES], check=True)
        sys.path.insert(0, solver)
        asyncio.run(create(args.environment_file, args.prefix.resolve()))


if __name__ == "__main__":
    main()
