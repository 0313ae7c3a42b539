"""`token-adapter demo`: the main job on the sample model, with nothing to prepare."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

from token_adapter.cli.arguments import add_config_arguments, load_command_config
from token_adapter.cli.console import headline_metrics, logging_to, print_table
from token_adapter.d2 import attach, load_model
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.predictions import annotate, categories_of
from token_adapter.d2.study.settings import Setting, last_blocks, stack_depth
from token_adapter.files import write_json
from token_adapter.measure.flops import count_gflops
from token_adapter.modeling.hook import without_reduction
from token_adapter.photos import read_photo
from token_adapter.pictures.overlay import Overlay
from token_adapter.pictures.sheet import contact_sheet, save_picture
from token_adapter.study.trial import Trial

PICTURED_SCENES, TIMED_SCENES, PANEL_SIDE = 3, 20, 400
SHOWN_SCORE = 0.3
FOR_REAL = f"""\
The scenes are synthetic and small, so these figures say nothing about COCO. For the official
Swin-L model on real COCO, run:

  DETECTRON2_DATASETS=/path/to/datasets {shlex.quote(sys.executable)} \\
      -m token_adapter.cli.train_net --eval-only \\
      --config-file coco/instance/swin_large_stage3_lb15_lm3.yaml
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, default="sample/panoptic")
    parser.add_argument("--output", type=Path, default=Path("output/demo"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, _ = load_command_config(args)
    print(
        "Evaluating the sample model on synthetic scenes. The first run downloads Swin-B (350 MB)."
    )
    with logging_to(args.output / "log.txt"):
        plain, model = without_reduction(cfg), load_model(cfg)
        depth = stack_depth(cfg, model)
        configs = [plain] + [
            last_blocks(plain, depth, depth, METHOD=method) for method in ("paper", "adaptive")
        ]
        evaluations = [Evaluation(one, cfg.DATASETS.TEST[0]) for one in configs]
        photos = [read_photo(r["file_name"]) for r in evaluations[0].records[:TIMED_SCENES]]
        items = [model.prepare(photo) for photo in photos]
        results: list[dict[str, Any]] = []
        pictures = [{"scene": Overlay(p, PANEL_SIDE).draw()} for p in photos[:PICTURED_SCENES]]
        for evaluation in evaluations:
            result = evaluation.run(attach(model, evaluation.cfg))
            gflops = count_gflops(model.network(), model.preprocess(items[:1]).tensor)
            results.append(result | {"gflops": gflops})
            for row, photo, item in zip(pictures, photos, items, strict=False):
                drawn = annotate(
                    model.find(item, SHOWN_SCORE), Overlay(photo, PANEL_SIDE), categories_of(cfg)
                )
                row[result["settings"]["reduction"]] = drawn.overlay.draw()
        speeds = Trial(model, list(map(Setting, configs)), whole_model=True).speed_alone(items)

    results = [result | speed for result, speed in zip(results, speeds, strict=True)]
    write_json(args.output / "results.json", results)
    save_picture(contact_sheet(pictures), args.output / "side_by_side.png")
    print_table([_row(result) for result in results])
    print(
        f"{results[0]['images']} scenes; GFLOPs on the first; times on {len(items)}, in turns, "
        f"on {results[0]['environment']['hardware']}.\n"
        f"Picture: {args.output / 'side_by_side.png'}\n\n{FOR_REAL}"
    )


def _row(result: dict[str, Any]) -> dict[str, Any]:
    return {
        "setting": result["setting"],
        **headline_metrics(result),
        "GFLOPs": result["gflops"],
        "ms": round(1000 * result["seconds"]),
        "speed-up": result["speed_up"],
    }
