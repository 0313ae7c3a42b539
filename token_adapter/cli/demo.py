"""`token-adapter demo`: the main job on the sample model, with nothing to prepare."""

from __future__ import annotations

import argparse
import shlex
import sys
from itertools import islice
from pathlib import Path

from token_adapter.cli.arguments import add_config_arguments, load_command
from token_adapter.cli.console import logging_to
from token_adapter.cli.report import format_markdown
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.study.comparison import Comparison
from token_adapter.d2.study.examples import PANEL_SIDE, Study
from token_adapter.d2.study.grids import last_blocks
from token_adapter.io.overlay import Overlay
from token_adapter.io.sheets import contact_sheet
from token_adapter.io.writing import Outputs
from token_adapter.study.rows import as_json

PICTURED_SCENES, SHOWN_SCORE = 3, 0.3
RESULTS, PICTURE = "results.json", "side_by_side.png"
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
        study = Study(cfg, threshold=SHOWN_SCORE)
        comparison = Comparison(study)
        depth = comparison.depth(cfg)
        for method in ("paper", "adaptive"):
            comparison.add(last_blocks(study.cfg, depth, depth, METHOD=method))
        rows, panels = comparison.run(), []
        outputs.write_json(RESULTS, [as_json(row, class_names(cfg)) for row in rows])
        for scene in islice(study.examples, PICTURED_SCENES):
            results = {c.name: study.panel(c, scene) for c in comparison.candidates}
            panels.append({"scene": Overlay(scene.photo, PANEL_SIDE).draw(), **results})
        with outputs.writing(PICTURE) as scratch:
            contact_sheet(panels).save(scratch)

    print(f"\n{format_markdown(rows)}\nPicture: {args.output / PICTURE}\n\n{FOR_REAL}")
    study.skipped.check()
