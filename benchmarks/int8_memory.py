"""The peak memory of `predict` with Swin-L in int8, on one 800 x 1199 photo. For Linux."""

from __future__ import annotations

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image

from benchmarks.saving import save_results
from token_adapter.d2 import load_config
from token_adapter.d2.modeling.build import build_untrained

CONFIG = "coco/instance/swin_large_int8"


def write_random_weights(path: Path) -> None:
    torch.save({"model": build_untrained(load_config(CONFIG)).state_dict()}, path)


def main() -> None:
    with TemporaryDirectory() as folder:
        photo, weights = Path(folder, "photo.png"), Path(folder, "weights.pth")
        Image.effect_noise((1199, 800), 64).save(photo)
        with ProcessPoolExecutor(1) as pool:  # a child's peak would start at this process's
            pool.submit(write_random_weights, weights).result()
        command = [sys.executable, "-m", "token_adapter", "predict", str(photo), "--config", CONFIG]
        command += ["--output", f"{folder}/output", "MODEL.WEIGHTS", str(weights)]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("predict failed")
    save_results(
        "int8_memory", [{"config": CONFIG, "peak_gb": round(usage.ru_maxrss * 1024e-9, 2)}]
    )


if __name__ == "__main__":
    main()
