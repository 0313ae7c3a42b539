"""`token-adapter reproduce`: every published setting, measured beside published."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_override_arguments, image_size, positive_int
from token_adapter.cli.console import logging_to
from token_adapter.cli.report import plot_names, write_report
from token_adapter.d2 import load_config
from token_adapter.d2.checkpoint.locating import locate
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.study.ablation import protocol, published_input, published_part
from token_adapter.d2.study.comparison import Comparison
from token_adapter.d2.study.grids import changed
from token_adapter.errors import InputError, SkippedFiles
from token_adapter.io.digest import PACKAGE
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog, resume_key
from token_adapter.io.spreadsheets import csv_bytes
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.study.reports import as_json
from token_adapter.study.rows import as_row
from token_adapter.study.trial import Candidate, Measurement, Trial

SUITES = read_yaml(PACKAGE / "study/published.yaml")
FILES = [f"reproduce.{suffix}" for suffix in ("json", "md", "csv", "tex")]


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
    with Outputs(args.output) as outputs, logging_to(args.output / "log.txt"):
        # A run of days must not fail on its last dataset.
        evaluations = {name: Evaluation(cfg, cfg.DATASETS.TEST[0]) for name, cfg in configs.items()}
        for name, evaluation in evaluations.items():
            scores = [metric.name for metric in evaluation.metrics()]
            outputs.check(*FILES, *plot_names("reproduce", scores, name))
            locate(evaluation.cfg.MODEL.WEIGHTS)
        skipped = SkippedFiles()
        tables = {name: _run_suite(name, evaluations[name], args, skipped) for name in evaluations}
        rows = [row for table in tables.values() for row in table]
        outputs.write_json("reproduce.json", list(map(as_json, rows)))
        outputs.write_bytes("reproduce.csv", csv_bytes(list(map(as_row, rows))))
        text = write_report(outputs, "reproduce", "reproduce", tables)
    print(f"\n{text}\nSaved in {args.output}")
    skipped.check()


def _configure(text: str, args: argparse.Namespace) -> tuple[str, CfgNode]:
    name, _, weights = text.partition("=")
    if name not in SUITES:
        raise InputError(f"--suite must be one of {', '.join(SUITES)}, got {name!r}")
    overrides = list(args.opts)
    if weights:
        overrides += ["MODEL.WEIGHTS", weights]
    if args.limit:
        overrides += ["TEST.MAX_IMAGES", args.limit]
    return name, load_config(SUITES[name]["config"], overrides)


def _run_suite(
    name: str, evaluation: Evaluation, args: argparse.Namespace, skipped: SkippedFiles
) -> list[Measurement]:
    """A row's time is by the paper's protocol. What the resume log has is not run again."""
    suite, cfg, published = SUITES[name], evaluation.cfg, []
    comparison = Comparison(cfg, skipped=skipped)
    for values in suite["settings"]:  # the first is the unreduced model
        figures = dict(zip(suite["columns"], values, strict=False))
        span = {key: figures.pop(key) for key in ("STAGE", "L_B", "L_M") if key in figures}
        comparison.add(changed(comparison.cfg, METHOD="paper", **suite["ratios"], **span))
        published.append(figures)
    hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
    data = evaluation.classes, evaluation.records
    key = resume_key(comparison.unreduced, cfg, data, suite, hardware, batch_size(cfg))
    rows = comparison.with_labels(evaluation, ResumeLog(args.output / f"{name}.jsonl", key))
    rows = comparison.with_gflops(rows, args.size)
    timings = _time_as_published(comparison, args)
    slowest = min(range(len(rows)), key=lambda index: published[index].get("im/s", math.inf))
    measured = []
    for row, timing, figures in zip(rows, timings, published, strict=True):
        shared = {
            "suite": name,
            "im/s of": protocol(cfg, args.size),
            "ratio": timings[slowest].seconds / timing.seconds,
            "paper's ratio": figures.get("im/s", math.nan) / published[slowest]["im/s"],
            "whole model ms": 1000 * row.seconds,
            "whole model speed-up": row.speed_up.median,
        }
        columns = {**row.columns, **shared} | {f"published {k}": v for k, v in figures.items()}
        details = {**row.details, **shared, "published": figures}
        row = row._replace(seconds=timing.seconds, speed_up=timing.speed_up)
        measured.append(row._replace(columns=columns, details=details))
    return measured


def _time_as_published(comparison: Comparison, args: argparse.Namespace) -> list[Measurement]:
    cfg, size = comparison.cfg, batch_size(comparison.cfg)
    images = published_input(cfg, comparison.unreduced, args.size).repeat(size, 1, 1, 1)
    parts = [Candidate(c.name, published_part(cfg, c.model)) for c in comparison.candidates]
    rounds = [images] * (args.repeats or (3 if cfg.MODEL.DEVICE == "cpu" else 30))
    timings = Trial().run(parts, progress(rounds, "timing", unit="round", leave=False))
    return [timing._replace(seconds=timing.seconds / size) for timing in timings]
