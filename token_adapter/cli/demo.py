"""`token-adapter demo`: the main job on the sample model, with nothing to prepare."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from PIL import Image

from token_adapter.cli.arguments import add_config_arguments, load_command
from token_adapter.cli.console import logging_to, print_table
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.loop import InferenceLoop, predictions
from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.study.comparison import Comparison
from token_adapter.d2.study.examples import Example, Examples
from token_adapter.d2.study.grids import Contender, last_blocks, stack_depth
from token_adapter.io.overlay import Overlay
from token_adapter.io.sheets import contact_sheet
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.study.reports import LEGEND, table_rows

PICTURED_SCENES, PANEL_SIDE = 3, 400
RESULTS, PICTURE = "results.json", "side_by_side.png"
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
    cfg, _, _, inputs = load_command(args)
    print(
        "Evaluating the sample model on synthetic scenes. The first run downloads Swin-B (350 MB)."
    )
    with Outputs(args.output, inputs) as outputs, logging_to(args.output / "log.txt"):
        outputs.check(RESULTS, PICTURE)
        evaluation, comparison = Evaluation(cfg, cfg.DATASETS.TEST[0]), Comparison(cfg)
        depth = stack_depth(cfg, comparison.unreduced)
        for method in ("paper", "adaptive"):
            comparison.add(Contender(last_blocks(comparison.cfg, depth, depth, METHOD=method)))
        scenes = Examples(comparison.unreduced, evaluation.records[:PICTURED_SCENES])
        rows = comparison.with_gflops(comparison.with_labels(evaluation), scenes[0])
        outputs.write_json(RESULTS, [row.as_json() for row in rows])
        with outputs.writing(PICTURE) as scratch:
            contact_sheet([_panels(comparison, scene) for scene in scenes]).save(scratch)

    table = table_rows([row.result for row in rows])
    print_table([shown | {"GFLOPs": row.gflops} for shown, row in zip(table, rows, strict=True)])
    hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
    print(
        f"{LEGEND}\n{len(evaluation.records)} scenes, in turns, on {hardware}; GFLOPs on the first."
        f"\nPicture: {args.output / PICTURE}\n\n{FOR_REAL}"
    )


def _panels(comparison: Comparison, scene: Example) -> dict[str, Image.Image]:
    panels = {"scene": Overlay(scene.photo, PANEL_SIDE).draw()}
    for entrant, _, model in comparison.members:
        item, launch = entrant.prepare(scene).item, predictions(SHOWN_SCORE)
        (result,) = InferenceLoop(1).results(model, [item], launch)
        panels[entrant.name] = draw(result, scene.photo, model.classes.categories, PANEL_SIDE)
    return panels
