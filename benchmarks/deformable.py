"""Time transformers' deformable models on our operations, beside their own code.

Each has Swin-T and random weights, and takes one 800 x 1216 image. Every way of running it gets a
process of its own, for its peak memory, and those take turns. Needs transformers, and Linux.
Name models to measure only those again: the others' rows stay, if they are this processor's.
"""

from __future__ import annotations

import argparse
import csv
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

import token_adapter
from benchmarks.saving import RESULTS, save_results
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timer import time_in_turns

SIZE = 800, 1216
LIBRARY, PRECISIONS = "transformers", {"exact": "fp32", "int8": "int8"}
MODELS = {  # each one's family, head, and first stage of the backbone
    "Mask2Former": ("Mask2Former", "UniversalSegmentation", 1),
    "OneFormer": ("OneFormer", "UniversalSegmentation", 1),
    "Grounding DINO": ("GroundingDino", "ObjectDetection", 2),
    "Deformable DETR": ("DeformableDetr", "ObjectDetection", 2),
}
PROMPT = [101, *[2000, 2001, 1012] * 5, 102]  # five phrases of two words


@cache
def load(name: str, way: str) -> tuple[Any, dict[str, Tensor]]:
    torch.manual_seed(0)
    family, head, first_stage = MODELS[name]
    swin = {"model_type": "swin", "out_indices": list(range(first_stage, 5))}
    config = getattr(transformers, f"{family}Config")(backbone_config=swin, num_labels=80)
    model = getattr(transformers, f"{family}For{head}")(config).eval()
    inputs = {"pixel_values": torch.randn(1, 3, *SIZE)}
    if family == "OneFormer":
        inputs["task_inputs"] = torch.randint(100, (1, config.task_seq_len))
    if family == "GroundingDino":
        inputs["input_ids"] = torch.tensor([PROMPT])
    if way != LIBRARY:
        token_adapter.apply(model, precision=PRECISIONS[way])
    return model, inputs


@torch.no_grad()
def run(name: str, way: str) -> float:
    """Make one pass, and return the process's peak memory in MB."""
    model, inputs = load(name, way)
    model(**inputs)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, repeats: int) -> list[dict[str, Any]]:
    peaks: dict[str, float] = {}

    def run_in(process: ProcessPoolExecutor, way: str) -> None:
        peaks[way] = process.submit(run, name, way).result()

    with ExitStack() as stack:
        start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        passes = {
            way: partial(run_in, stack.enter_context(start()), way)
            for way in (LIBRARY, *PRECISIONS)
        }
        latencies = time_in_turns(passes, repeats)
    return [
        {
            "model": name,
            "code": way,
            "seconds": latency.median,
            "fastest": latency.fastest,
            "slowest": latency.slowest,
            "speed-up": latencies[LIBRARY].median / latency.median,
            "peak MB": round(peaks[way]),
            "passes": repeats,
            "threads": torch.get_num_threads(),
            "transformers": transformers.__version__,
        }
        for way, latency in latencies.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    names, rows = args.model or list(MODELS), list[dict[str, Any]]()
    if (earlier := RESULTS / "deformable.csv").exists():
        lines = earlier.read_text(encoding="utf-8").splitlines()
        hardware = describe_environment("cpu")["hardware"]
        rows += [
            row
            for row in csv.DictReader(lines)
            if row["model"] not in names and row["processor"] == hardware
        ]
    rows += [row for name in names for row in measure(name, args.repeats)]
    save_results("deformable", rows)


if __name__ == "__main__":
    main()
