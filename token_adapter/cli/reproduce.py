"""`token-adapter reproduce`: every published setting, measured beside published."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from token_adapter.cli.arguments import add_override_arguments, image_size, positive_int
from token_adapter.cli.console import format_table, logging_to
from token_adapter.d2 import load_config
from token_adapter.d2.checkpoint.locating import locate
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.evaluation.scores import SCORES, headline_scores
from token_adapter.d2.study.ablation import (
    paper_rows,
    plot_by_stage,
    plot_files,
    protocol,
    published_gflops,
    published_input,
    published_part,
    setting_columns,
)
from token_adapter.d2.study.comparison import Comparison, Row
from token_adapter.d2.study.grids import Contender, changed
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE, digest
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.study.reports import LEGEND, format_csv, format_latex, show_change, show_spread
from token_adapter.study.trial import Entrant, Result, Trial

SUITES = read_yaml(PACKAGE / "study/published.yaml")
FILES = [f"reproduce.{suffix}" for suffix in ("json", "md", "csv", "tex")]
RATIOS = "Both ratios are of im/s, over the paper's slowest setting: it gives none unreduced."


class _Measured(NamedTuple):
    row: Row
    columns: Record  # its keys
    timed: Result  # by the paper's protocol
    speeds: Record
    published: Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        action="append",
        metavar="NAME[=WEIGHTS]",
        help=f"one of {', '.join(SUITES)}, with a checkpoint to use in place of the official "
        "download; may be repeated (default: instance and panoptic)",
    )
    parser.add_argument("--limit", type=positive_int, help="most images per setting")
    parser.add_argument("--size", type=image_size, help="of the timed input; default: the paper's")
    parser.add_argument("--repeats", type=positive_int, help="timed passes (CPU: 3, GPU: 30)")
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"), metavar="FOLDER")
    add_override_arguments(parser)


def run(args: argparse.Namespace) -> None:
    configs = dict(_configure(text, args) for text in args.suite or ["instance", "panoptic"])
    plots = {name: plot_files(f"reproduce.{name}", [*SCORES]) for name in configs}
    listed, sheet, tables, latex = list[Record](), list[Record](), [], []
    with Outputs(args.output) as outputs, logging_to(args.output / "log.txt"):
        outputs.check(*FILES, *(name for own in plots.values() for name in chain(*own.values())))
        # A run of days must not fail on its last dataset.
        evaluations = {name: Evaluation(cfg, cfg.DATASETS.TEST[0]) for name, cfg in configs.items()}
        for cfg in configs.values():
            locate(cfg.MODEL.WEIGHTS)
        for name, evaluation in evaluations.items():
            own = _run_suite(name, evaluation, args)
            facts = {"suite": name, "images": len(evaluation.records)}
            timed = {"timed": protocol(evaluation.cfg, args.size)}
            results, columns = [one.row.result for one in own], [one.columns for one in own]
            figures = [headline_scores(one.row.details) | one.speeds for one in own]
            for one, more in zip(own, figures, strict=True):
                published = {f"published {key}": value for key, value in one.published.items()}
                sheet.append(facts | one.columns | more | published | timed)
                listed.append(facts | one.row.as_json() | {"published": one.published})
                listed[-1]["paper_protocol"] = timed | one.speeds
            printed = paper_rows(results, columns, figures)
            rows = [_row(one, is_first=not index) for index, one in enumerate(own)]
            tables += [f"{name}, {facts['images']} images: measured (published); change\n"]
            tables += [f"{format_table(rows)}\n", f"GFLOPs and im/s are of {timed['timed']}.\n"]
            tables.append(f"{format_table(printed)}\n")
            latex.append(f"% {name}; GFLOPs and im/s of {timed['timed']}\n{format_latex(printed)}")
            pairs = zip(results, own, strict=True)
            points = [result._replace(speed_up=one.timed.speed_up) for result, one in pairs]
            plot_by_stage(outputs, {n: plots[name][n] for n in results[0].scores}, points, columns)
        tables.append(f"{LEGEND}\n{RATIOS}\n")
        outputs.write_json(FILES[0], listed)
        for file, text in zip(FILES[1:], (tables, [format_csv(sheet)], latex), strict=True):
            outputs.write_text(file, "\n".join(text))
    print("", *tables, sep="\n")
    print(f"Published figures cover each whole validation set. Saved in {args.output}")


def _configure(text: str, args: argparse.Namespace) -> tuple[str, CfgNode]:
    name, _, weights = text.partition("=")
    if name not in SUITES:
        raise InputError(f"--suite must be one of {', '.join(SUITES)}, got {name!r}")
    options = ["MODEL.WEIGHTS", weights] * bool(weights)
    options += ["TEST.MAX_IMAGES", args.limit] * bool(args.limit)
    return name, load_config(SUITES[name]["config"], [*args.opts, *options])


def _run_suite(name: str, evaluation: Evaluation, args: argparse.Namespace) -> list[_Measured]:
    """What the folder's resume logs have is not run again."""
    suite, cfg, published = SUITES[name], evaluation.cfg, []
    comparison = Comparison(cfg)
    for row in suite["settings"]:  # the first is the unreduced model
        published.append(values := dict(zip(suite["columns"], row, strict=False)))
        span = {key: values.pop(key) for key in ("STAGE", "L_B", "L_M") if key in values}
        comparison.add(
            Contender(changed(comparison.cfg, METHOD="paper", **suite["ratios"], **span))
        )
    hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
    key = digest(evaluation.digest(comparison.unreduced), suite, hardware, batch_size(cfg))
    rows = comparison.with_labels(evaluation, ResumeLog(args.output / f"{name}.jsonl", key))
    log = ResumeLog(args.output / f"{name}.timing.jsonl", digest(key, args.size))
    timings = _time_as_published(comparison, args, log)
    slowest = min(range(len(rows)), key=lambda at: published[at].get("im/s", math.inf))
    measured = []
    for row, member, timed, figures in zip(
        rows, comparison.members, timings, published, strict=True
    ):
        speeds = {
            "GFLOPs": published_gflops(cfg, member.model, args.size),
            "im/s": 1 / timed.seconds,
            "ratio": timings[slowest].seconds / timed.seconds,
            "paper's ratio": figures["im/s"] / published[slowest]["im/s"]
            if "im/s" in figures
            else None,
        }
        row = row._replace(gflops=speeds["GFLOPs"])
        measured.append(
            _Measured(row, setting_columns(member.cfg, member.model), timed, speeds, figures)
        )
    return measured


def _time_as_published(
    comparison: Comparison, args: argparse.Namespace, log: ResumeLog
) -> list[Result]:
    cfg, model = comparison.cfg, comparison.unreduced
    images = model.preprocess([published_input(cfg, model, args.size)]).tensor
    parts = [published_part(cfg, member.model) for member in comparison.members]
    entrants = [Entrant("", part, run_batch=partial(_together, part)) for part in parts]
    size = batch_size(cfg)
    repeats = range(args.repeats or (3 if cfg.MODEL.DEVICE == "cpu" else 30))
    shown = progress(repeats, "timing", unit="round", leave=False)
    batches = (dict.fromkeys(range(turn * size, (turn + 1) * size), images) for turn in shown)
    return Trial(log=log).run_batches(entrants, batches)


def _together(part: Callable[[Tensor], object], images: list[Tensor]) -> list[None]:
    part(torch.cat(images))
    return [None] * len(images)


def _row(own: _Measured, is_first: bool) -> dict[str, Any]:
    def shown(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    result, cells = own.row.result, {"setting": own.row.result.name}
    for name, value in headline_scores(own.row.details).items():
        cells[name] = f"{shown(value)} ({shown(own.published.get(name))})"
        cells[name] += "" if is_first else f"; {show_change(result.scores[name])}"
    return {**cells, "speed-up": show_spread(result.speed_up), "total s": result.seconds}
