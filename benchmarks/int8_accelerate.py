"""What `accelerate` chooses for a Swin-B pipeline with its defaults, and the gain on other photos.

It needs what `int8_errors` does.
"""

from __future__ import annotations

import os
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import torch
import transformers

import token_adapter
from benchmarks.int8_errors import MODELS
from benchmarks.saving import save_results
from token_adapter.measure.timer import timed
from token_adapter.metrics.intervals import speed_up
from token_adapter.patch.apply import setting_of

PHOTOS, CLASSES = 60, 1000


def main() -> None:
    load = partial(transformers.pipeline, "image-classification", MODELS["Swin-B"], top_k=CLASSES)
    original, accelerated = load(), token_adapter.accelerate(load())
    paths = sorted(Path(os.environ["DETECTRON2_DATASETS"], "coco/val2017").iterdir())[:PHOTOS]
    seconds_before, seconds_after, overlaps, same_labels = [], [], [], []
    for path in map(str, paths):
        expected, seconds = timed(partial(original, path))
        seconds_before.append(seconds)
        actual, seconds = timed(partial(accelerated, path))
        seconds_after.append(seconds)
        # Two classes can share a label, and then keep their order.
        before, after = (
            torch.tensor([entry["score"] for entry in sorted(entries, key=itemgetter("label"))])
            for entries in (expected, actual)
        )
        overlaps.append(float(before.minimum(after).sum()))
        same_labels.append(expected[0]["label"] == actual[0]["label"])
    row = {
        "setting": setting_of(accelerated.model).name,
        "speed_up": round(speed_up(seconds_before, seconds_after).median, 2),
        "probability_overlap": round(fmean(overlaps), 3),
        "same_label": sum(same_labels),
        "photos": len(paths),
        "threads": torch.get_num_threads(),
    }
    save_results("int8_accelerate", [row])


if __name__ == "__main__":
    main()
