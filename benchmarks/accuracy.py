"""Scores against speed on trained models, beside smaller inputs, by `token-adapter compare`.

    python -m benchmarks.accuracy SUITE

It scores the first photos of COCO's val2017 in `$DETECTRON2_DATASETS`, or the sample model's
scenes. Scores need many photos and times an idle machine, so `--part` runs either alone. The
results are saved once both exist, and `owl_vit` then draws the README's plot.
"""

from __future__ import annotations

import argparse
import csv
import shutil
from pathlib import Path

from benchmarks.saving import RESULTS, save_results
from token_adapter import cli

# The config, its settings, and how many photos are scored and timed.
SUITES = {
    "owl_vit": (
        "coco/owl/vit_base",
        [
            "coco/owl/vit_base_fast",
            "METHOD=paper,L_B=6,L_A=0,R=0.33",
            "SCALE=0.875,0.75",
            "PRECISION=int8",
            "coco/owl/vit_base_fast,PRECISION=int8",
        ],
        {"scores": 150, "times": 15},
    ),
    "sam2": (
        "coco/sam2/hiera_tiny",
        [
            "METHOD=paper,adaptive,STAGE=3,L_B=0,L_A=0",
            "SCALE=0.90625,0.5625",
            "SCALE=0.5625,ZOOM=true",
        ],
        {"scores": 40, "times": 8},
    ),
    "sample": (
        "sample/panoptic",
        ["METHOD=paper,adaptive,STAGE=3,L_B=0,L_A=0", "SCALE=0.85,0.7", "PRECISION=int8"],
        {"scores": 100, "times": 20},
    ),
}
TIME_COLUMNS = ("ms", "im/s", "speed-up", "speed-up q1", "speed-up q3", "hardware")
SCRATCH = Path("output/benchmarks")
README_PLOT = RESULTS.parents[1] / "docs/images/owl_vit.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--part", choices=["scores", "times"])
    args = parser.parse_args()
    config, settings, photos = SUITES[args.suite]
    folder = SCRATCH / args.suite
    for count in [photos[args.part]] if args.part else photos.values():
        words = ["compare", "--config", config, "--limit", str(count), "--no-gflops"]
        words += [f"--setting={setting}" for setting in settings]
        cli.main([*words, "--output", str(folder / str(count))])
    paths = [folder / str(count) / "compare.csv" for count in photos.values()]
    if not all(path.exists() for path in paths):
        return
    scores, times = (csv.DictReader(path.read_text().splitlines()) for path in paths)
    rows = [
        scored
        | {column: timed[column] for column in TIME_COLUMNS}
        | {"timed images": timed["images"]}
        for scored, timed in zip(scores, times, strict=True)
    ]
    save_results(args.suite, rows)
    if args.suite == "owl_vit":
        cli.main(["report", str(RESULTS / "owl_vit.csv"), "--output", str(folder / "report")])
        shutil.copyfile(folder / "report/plot.box_AP.png", README_PLOT)


if __name__ == "__main__":
    main()
