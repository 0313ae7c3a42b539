"""`token-adapter reproduce`: every published setting, measured beside published."""

from __future__ import annotations

import argparse
import math
from itertools import chain, starmap
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_override_arguments, image_size, positive_int
from token_adapter.cli.console import logging_to
from token_adapter.cli.report import plot_names, write_report
from token_adapter.d2 import load_config
from token_adapter.d2.checkpoint.locating import locate
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.study.ablation import protocol, published_input, published_part
from token_adapter.d2.study.comparison import Comparison
from token_adapter.d2.study.examples import Study
from token_adapter.d2.study.grids import changed
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE
from token_adapter.io.progress import progress
from token_adapter.io.writing import Outputs
from token_adapter.study.rows import as_csv, as_json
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
        outputs.check(*FILES)
        # A run of days must not fail on its last dataset.
        studies = {name: Study(cfg, limit=args.limit) for name, cfg in configs.items()}
        for name, study in studies.items():
            outputs.check(*plot_names("reproduce", (m.name for m in study.metrics), name))
            locate(study.cfg.MODEL.WEIGHTS)
        skipped = [study.skipped for study in studies.values()]
        tables = {name: _run_suite(name, studies.pop(name), args) for name in configs}
        rows = [(row, class_names(configs[name])) for name in tables for row in tables[name]]
        outputs.write_json("reproduce.json", list(starmap(as_json, rows)))
        outputs.write_bytes("reproduce.csv", as_csv(chain(*tables.values())))
        text = write_report(outputs, "reproduce", "reproduce", tables)
    print(f"\n{text}\nSaved in {args.output}")
    for files in skipped:
        files.check()


def _configure(text: str, args: argparse.Namespace) -> tuple[str, CfgNode]:
    name, _, weights = text.partition("=")
    if name not in SUITES:
        raise InputError(f"--suite must be one of {', '.join(SUITES)}, got {name!r}")
    overrides = [*args.opts, "MODEL.WEIGHTS", weights] if weights else args.opts
    return name, load_config(SUITES[name]["config"], overrides)


def _run_suite(name: str, study: Study, args: argparse.Namespace) -> list[Measurement]:
    """A row's time is by the paper's protocol. What the resume log has is not run again."""
    suite, cfg, published = SUITES[name], study.cfg, []
    comparison = Comparison(study)
    for values in suite["settings"]:  # the first is the unreduced model
        figures = dict(zip(suite["columns"], values, strict=False))
        span = {key: figures.pop(key) for key in ("STAGE", "L_B", "L_M") if key in figures}
        comparison.add(changed(cfg, METHOD="paper", **suite["ratios"], **span))
        published.append(figures)
    rows = comparison.run(study.resume_log(args.output / f"{name}.jsonl", suite), size=args.size)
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
    images = published_input(cfg, comparison.study.model, args.size).repeat(size, 1, 1, 1)
    parts = [Candidate(c.name, published_part(cfg, c.model)) for c in comparison.candidates]
    rounds = [images] * (args.repeats or (3 if cfg.MODEL.DEVICE == "cpu" else 30))
    timings = Trial().run(parts, progress(rounds, "timing", unit="round", leave=False))
    return [timing._replace(seconds=timing.seconds / size) for timing in timings]
