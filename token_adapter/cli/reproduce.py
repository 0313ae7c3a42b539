"""`token-adapter reproduce`: every published setting, measured beside published."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_override_arguments, positive_int
from token_adapter.cli.console import format_table, headline_metrics, logging_to
from token_adapter.d2 import attach, load_config, load_model
from token_adapter.d2.checkpoints.files import locate
from token_adapter.d2.config.loading import PACKAGE
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.study.settings import changed
from token_adapter.errors import InputError
from token_adapter.files import write_json, write_text

SUITES = read_yaml(PACKAGE / "study/published.yaml")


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
    results: list[dict[str, Any]] = []
    tables = []
    with logging_to(args.output / "log.txt"):
        for cfg in configs.values():  # a run of days must not fail on its last dataset
            Evaluation(cfg, cfg.DATASETS.TEST[0])
            locate(cfg.MODEL.WEIGHTS)
        for name, cfg in configs.items():
            own = _run_suite(name, cfg, args.output / name)
            results += own
            heading = f"{name}, {own[0]['images']} images: measured (published)"
            tables.append(f"{heading}\n\n{format_table([_row(result) for result in own])}\n")
    write_json(args.output / "reproduce.json", results)
    write_text(args.output / "reproduce.md", "\n".join(tables))
    print("", *tables, sep="\n")
    print(f"Published figures cover each whole validation set. Saved in {args.output}")


def _configure(text: str, args: argparse.Namespace) -> tuple[str, CfgNode]:
    name, _, weights = text.partition("=")
    if name not in SUITES:
        raise InputError(f"--suite must be one of {', '.join(SUITES)}, got {name!r}")
    options = ["MODEL.WEIGHTS", weights] * bool(weights)
    options += ["TEST.MAX_IMAGES", args.limit] * bool(args.limit)
    return name, load_config(SUITES[name]["config"], [*args.opts, *options])


def _run_suite(name: str, cfg: CfgNode, folder: Path) -> list[dict[str, Any]]:
    """Evaluate each setting that has no saved result for the same weights, data and config."""
    suite, model, results = SUITES[name], load_model(cfg), []
    for row in suite["settings"]:
        values = dict(zip(suite["columns"], row, strict=False))
        span = {key: values.pop(key) for key in ("STAGE", "L_B", "L_M") if key in values}
        setting = changed(cfg, METHOD="paper", **suite["ratios"], **span)
        place = folder / "_".join(f"{key.lower()}{value}" for key, value in span.items())
        evaluation = Evaluation(setting, cfg.DATASETS.TEST[0], place)
        saved = place / f"results-{evaluation.fingerprint(model)}.json"
        if not saved.exists():
            write_json(saved, evaluation.run(attach(model, setting)))
        results.append({"suite": name, **json.loads(saved.read_bytes()), "published": values})
    return results


def _row(result: dict[str, Any]) -> dict[str, Any]:
    def shown(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    row = {"setting": result["settings"]["reduction"]}
    for name, value in headline_metrics(result).items():
        row[name] = f"{shown(value)} ({shown(result['published'].get(name))})"
    seconds = result["seconds_per_image"]
    return row | {f"{part} s": seconds[part] for part in ("backbone", "total")}
