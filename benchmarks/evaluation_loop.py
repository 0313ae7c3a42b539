"""Time whole evaluations around a network that only waits, each in a process of its own."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.gpu_traffic import benchmark
from benchmarks.saving import save_results

RUNS = ("instance", 500), ("instance", 5000), ("panoptic", 500)


def main() -> None:
    rows = []
    for task, images in RUNS:
        words = "--scope", "evaluation", "--repeats", str(images)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # for its own peak memory
            report = process.submit(
                benchmark, *words, "--config", f"coco/{task}/swin_large"
            ).result()
        figures = {name: report[name] for name in ("images", "images_per_second", "peak_bytes")}
        rows.append({"task": task, **figures})
    save_results("evaluation_loop", rows)


if __name__ == "__main__":
    main()
