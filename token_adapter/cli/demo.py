"""`token-adapter demo`: the main job on the sample model, with nothing to prepare."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from PIL import Image

from token_adapter.cli.arguments import add_config_arguments, load_command
from token_adapter.cli.console import logging_to
from token_adapter.cli.report import format_markdown
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.loop import InferenceLoop, predictions
from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.study.comparison import Comparison
from token_adapter.d2.study.examples import Example, Examples
from token_adapter.d2.study.grids import last_blocks, stack_depth
from token_adapter.io.overlay import Overlay
from token_adapter.io.sheets import contact_sheet
from token_adapter.io.writing import Outputs
from token_adapter.study.reports import as_json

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
            comparison.add(last_blocks(comparison.cfg, depth, depth, METHOD=method))
        scenes = Examples(comparison.unreduced, evaluation.records[:PICTURED_SCENES])
        rows = comparison.with_gflops(comparison.with_labels(evaluation))
        outputs.write_json(RESULTS, list(map(as_json, rows)))
        with outputs.writing(PICTURE) as scratch:
            contact_sheet([_panels(comparison, scene) for scene in scenes]).save(scratch)

    print(f"\n{format_markdown(rows)}\nPicture: {args.output / PICTURE}\n\n{FOR_REAL}")
    comparison.skipped.check()


def _panels(comparison: Comparison, scene: Example) -> dict[str, Image.Image]:
    panels = {"scene": Overlay(scene.photo, PANEL_SIDE).draw()}
    for candidate in comparison.candidates:
        model = candidate.model
        item, launch = candidate.prepare(scene).item, predictions(SHOWN_SCORE)
        (result,) = InferenceLoop(1).results(model, [item], launch)
        panels[candidate.name] = draw(result, scene.photo, model.classes.categories, PANEL_SIDE)
    return panels
