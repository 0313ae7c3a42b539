"""What train_net.py runs."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser

from token_adapter.cli.console import headline_metrics, logging_to, print_table, short_errors
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.evaluation import Evaluation
from token_adapter.errors import InputError
from token_adapter.files import write_json, write_text

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    args = default_argument_parser().parse_args(argv)
    with short_errors():
        run(args)


def run(args: argparse.Namespace) -> None:
    if not args.config_file:
        raise InputError("name a config with --config-file")
    if not args.eval_only:
        raise InputError("training is not available: pass --eval-only")
    cfg = load_config(args.config_file, args.opts)
    with logging_to(Path(cfg.OUTPUT_DIR, "log.txt")):
        logger.info("Config:\n%s", cfg.dump())
        evaluate(cfg)


def evaluate(cfg: CfgNode) -> None:
    """Score every test set, write `results.json` and print the table."""
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty")
    output = Path(cfg.OUTPUT_DIR)
    evaluations = [Evaluation(cfg, name, output / "inference" / name) for name in cfg.DATASETS.TEST]
    model = load_model(cfg)
    results = [evaluation.run(model) for evaluation in evaluations]
    first, *others = results
    write_text(output / "config.yaml", cfg.dump())
    write_json(output / "results.json", {**first, "more_datasets": others} if others else first)
    settings, hardware = first["settings"], first["environment"]["hardware"]
    print(f"\n{settings['reduction']}; {settings['PRECISION']} on {hardware}")
    print_table([_row(result) for result in results])
    print(f"Times are per image. Results: {output / 'results.json'}  Log: {output / 'log.txt'}")


def _row(result: dict[str, Any]) -> dict[str, Any]:
    seconds = result["seconds_per_image"]
    parts = {"backbone": "backbone", "head": "head", "post": "postprocessing", "total": "total"}
    return {
        "dataset": result["dataset"],
        "images": result["images"],
        **headline_metrics(result),
        **{f"{label} ms": 1000 * seconds[part] for label, part in parts.items()},
        "im/s": 1 / seconds["total"],
    }
