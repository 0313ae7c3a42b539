"""Count the launches and the bytes of one GPU pass of Swin-L MaskDINO. It needs no GPU."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.saving import save_results
from token_adapter import cli

ADAPTER = "MODEL.TOKEN_ADAPTER"
OVERRIDES = {
    "fp32, MODEL.OPS pytorch": ["MODEL.OPS", "pytorch"],
    "fp32": [],
    "fp16": ["MODEL.PRECISION", "fp16", f"{ADAPTER}.L_B", "0", f"{ADAPTER}.L_M", "18"],
}


def benchmark(*words: str) -> dict[str, Any]:
    """Run `token-adapter benchmark`, and return its report."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "benchmark.json")
        cli.main(["benchmark", "--json", str(path), *words])
        return json.loads(path.read_text())


def main() -> None:
    words = "--count", "--scope", "model", "--size", "800x1216"
    rows = [
        {"build": build, **result}
        for build, keys in OVERRIDES.items()
        for result in benchmark(*words, "--config", "coco/instance/swin_large", *keys)["results"]
    ]
    save_results("gpu_traffic", rows)


if __name__ == "__main__":
    main()
