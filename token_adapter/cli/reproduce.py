"""`token-adapter reproduce`: every published setting, measured beside published."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_override_arguments, positive_int
from token_adapter.cli.console import format_table, logging_to
from token_adapter.d2 import load_config
from token_adapter.d2.checkpoints.locating import locate
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.evaluation.annotations import Annotations, annotations_of
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.evaluation.scores import headline_scores
from token_adapter.d2.study.comparison import Comparison, Row
from token_adapter.d2.study.examples import Example
from token_adapter.d2.study.grids import Contender, changed
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE, digest
from token_adapter.io.resume import ResumeLog
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timer import PartTimer
from token_adapter.metrics.metric import mean_of
from token_adapter.study.reports import LEGEND, show_change, show_spread

SUITES = read_yaml(PACKAGE / "study/published.yaml")
FILES, BACKBONE = ("reproduce.json", "reproduce.md"), "backbone seconds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        action="append",
        metavar="NAME[=WEIGHTS]",
        help=f"one of {', '.join(SUITES)}, with a checkpoint to use in place of the official "
        "download; may be repeated (default: instance and panoptic)",
    )
    parser.add_argument("--limit", type=positive_int, help="most images per setting")
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"), metavar="FOLDER")
    add_override_arguments(parser)


def run(args: argparse.Namespace) -> None:
    configs = dict(_configure(text, args) for text in args.suite or ["instance", "panoptic"])
    results, tables = list[dict[str, Any]](), []
    with Outputs(args.output) as outputs, logging_to(args.output / "log.txt"):
        outputs.check(*FILES)
        # A run of days must not fail on its last dataset.
        evaluations = {name: Evaluation(cfg, cfg.DATASETS.TEST[0]) for name, cfg in configs.items()}
        for cfg in configs.values():
            locate(cfg.MODEL.WEIGHTS)
        for name, evaluation in evaluations.items():
            own = _run_suite(SUITES[name], evaluation, args.output / f"{name}.jsonl")
            facts = {"suite": name, "images": len(evaluation.records)}
            results += [facts | row.as_json() | {"published": figures} for row, figures in own]
            heading = f"{name}, {facts['images']} images: measured (published); change"
            rows = [_row(*pair, is_first=not index) for index, pair in enumerate(own)]
            tables.append(f"{heading}\n\n{format_table(rows)}\n")
        tables.append(f"{LEGEND}\n")
        outputs.write_json(FILES[0], results)
        outputs.write_text(FILES[1], "\n".join(tables))
    print("", *tables, sep="\n")
    print(f"Published figures cover each whole validation set. Saved in {args.output}")


def _configure(text: str, args: argparse.Namespace) -> tuple[str, CfgNode]:
    name, _, weights = text.partition("=")
    if name not in SUITES:
        raise InputError(f"--suite must be one of {', '.join(SUITES)}, got {name!r}")
    options = ["MODEL.WEIGHTS", weights] * bool(weights)
    options += ["TEST.MAX_IMAGES", args.limit] * bool(args.limit)
    return name, load_config(SUITES[name]["config"], [*args.opts, *options])


def _run_suite(suite: Record, evaluation: Evaluation, log: Path) -> list[tuple[Row, Record]]:
    """Return each setting's row and its published figures. What `log` has is not run again."""
    cfg, comparison, published = evaluation.cfg, Comparison(evaluation.cfg), []
    for row in suite["settings"]:  # the first is the unreduced model
        published.append(values := dict(zip(suite["columns"], row, strict=False)))
        span = {key: values.pop(key) for key in ("STAGE", "L_B", "L_M") if key in values}
        comparison.add(
            Contender(changed(comparison.cfg, METHOD="paper", **suite["ratios"], **span))
        )
    hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
    key = digest(evaluation.digest(comparison.unreduced), suite, hardware)
    with ExitStack() as stack:
        for entrant, _, model in comparison.members:  # the paper times the backbone alone
            entrant.finish = partial(_with_seconds, stack.enter_context(PartTimer(model)))
        backbone = mean_of(BACKBONE, lambda found, _: found.backbone_seconds)
        rows = comparison.with_labels(evaluation, ResumeLog(log, key), [backbone])
    return list(zip(rows, published, strict=True))


def _with_seconds(parts: PartTimer, example: Example, output: Record) -> Annotations:
    return annotations_of(output)._replace(backbone_seconds=parts.passes.pop()["backbone"])


def _row(row: Row, published: Record, is_first: bool) -> dict[str, Any]:
    def shown(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    result, cells = row.result, {"setting": row.result.name}
    for name, value in headline_scores(row.details).items():
        cells[name] = f"{shown(value)} ({shown(published.get(name))})"
        cells[name] += "" if is_first else f"; {show_change(result.scores[name])}"
    seconds = {"backbone s": result.scores[BACKBONE].score, "total s": result.seconds}
    return {**cells, "speed-up": show_spread(result.speed_up), **seconds}
