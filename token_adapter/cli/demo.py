"""`token-adapter demo`: the main job on the sample model, with nothing to prepare."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

from token_adapter.cli.arguments import add_config_arguments, load_command_config
from token_adapter.cli.console import logging_to, print_table
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.predictions import annotate, categories_of
from token_adapter.d2.study.comparison import Row, check_scores
from token_adapter.d2.study.settings import Setting, last_blocks, stack_depth
from token_adapter.d2.study.sources import labelled_metrics, record_source
from token_adapter.d2.study.tallying import TALLIES, packed, paired_changes, with_tallies
from token_adapter.d2.study.workshop import Workshop
from token_adapter.files import write_json
from token_adapter.pictures.overlay import Overlay
from token_adapter.pictures.sheet import contact_sheet, save_picture
from token_adapter.study.reports import LEGEND, table_rows
from token_adapter.study.trial import Contest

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
        shop = Workshop(cfg)
        plain, depth = shop.cfg, stack_depth(cfg, shop.unreduced)
        settings = [Setting(plain)] + [
            Setting(last_blocks(plain, depth, depth, METHOD=name)) for name in ("paper", "adaptive")
        ]
        evaluations = [with_tallies(Evaluation(one.cfg, cfg.DATASETS.TEST[0])) for one in settings]
        sources = [record_source(shop.unreduced, r) for r in evaluations[0].records[:TIMED_SCENES]]
        results: list[dict[str, Any]] = []
        pictures = [
            {"scene": Overlay(s.photo, PANEL_SIDE).draw()} for s in sources[:PICTURED_SCENES]
        ]
        for setting, evaluation in zip(settings, evaluations, strict=True):
            model = shop.model(setting)
            result = evaluation.run(model)
            results.append(result | {"gflops": shop.gflops(setting, model, sources[0])})
            for row, (photo, item, _) in zip(pictures, sources, strict=False):
                drawn = annotate(
                    model.find(item, SHOWN_SCORE), Overlay(photo, PANEL_SIDE), categories_of(cfg)
                )
                row[setting.name] = drawn.overlay.draw()
        speeds = Contest([shop.entrant(setting) for setting in settings]).run(sources).results()
        changes = paired_changes(
            labelled_metrics(evaluations[0]), [packed(r.pop(TALLIES)) for r in results]
        )
        rows = [
            Row(speed._replace(scores=scores), setting, result, result["gflops"])
            for speed, scores, setting, result in zip(
                speeds, changes, settings, results, strict=True
            )
        ]
        for one in rows:
            check_scores(one.result.scores, one.details)

    write_json(args.output / "results.json", [row.as_json() for row in rows])
    save_picture(contact_sheet(pictures), args.output / "side_by_side.png")
    table = table_rows([row.result for row in rows])
    print_table([shown | {"GFLOPs": row.gflops} for shown, row in zip(table, rows, strict=True)])
    print(LEGEND)
    print(
        f"{results[0]['images']} scenes; GFLOPs on the first; times on {len(sources)}, in turns, "
        f"on {results[0]['environment']['hardware']}.\n"
        f"Picture: {args.output / 'side_by_side.png'}\n\n{FOR_REAL}"
    )
