"""`token-adapter reproduce`: every published setting, measured beside published."""

from __future__ import annotations

import argparse
import json
from hashlib import sha256
from pathlib import Path
from statistics import median
from typing import Any

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_override_arguments, positive_int
from token_adapter.cli.console import format_table, headline_metrics, logging_to
from token_adapter.d2 import load_config
from token_adapter.d2.checkpoints.files import locate
from token_adapter.d2.config.loading import PACKAGE
from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.study.comparison import check_scores
from token_adapter.d2.study.settings import Setting, changed
from token_adapter.d2.study.sources import labelled_metrics, record_source
from token_adapter.d2.study.tallying import TALLIES, packed, paired_changes, with_tallies
from token_adapter.d2.study.workshop import Workshop
from token_adapter.errors import InputError
from token_adapter.files import write_json, write_text
from token_adapter.measure.environment import describe_environment
from token_adapter.study.intervals import speed_up
from token_adapter.study.reports import LEGEND, as_json, show_change, show_spread
from token_adapter.study.trial import Contest, Result

SUITES = read_yaml(PACKAGE / "study/published.yaml")
TIMED_IMAGES = 5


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
            results += [result | as_json(compared) for compared, result in own]
            heading = f"{name}, {results[-1]['images']} images: measured (published); change"
            rows = [_row(*pair, is_first=not index) for index, pair in enumerate(own)]
            tables.append(f"{heading}\n\n{format_table(rows)}\n")
    tables.append(f"{LEGEND}\n")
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


def _run_suite(name: str, cfg: CfgNode, folder: Path) -> list[tuple[Result, dict[str, Any]]]:
    """Evaluate each setting that has no saved result for the same weights, data and config."""
    suite, shop, results, settings, marks = SUITES[name], Workshop(cfg), [], [], []
    for row in suite["settings"]:
        values = dict(zip(suite["columns"], row, strict=False))
        span = {key: values.pop(key) for key in ("STAGE", "L_B", "L_M") if key in values}
        setting = Setting(changed(cfg, METHOD="paper", **suite["ratios"], **span))
        place = folder / "_".join(f"{key.lower()}{value}" for key, value in span.items())
        evaluation = with_tallies(Evaluation(setting.cfg, cfg.DATASETS.TEST[0], place))
        model = shop.model(setting)
        marks.append(evaluation.fingerprint(model))
        saved = place / f"results-{marks[-1]}.json"
        if not saved.exists():
            write_json(saved, evaluation.run(model), indent=None)
        results.append({"suite": name, **json.loads(saved.read_bytes()), "published": values})
        results[-1][TALLIES] = packed(results[-1][TALLIES])
        settings.append(setting)

    # The settings ran hours apart, so their speed-ups come from a few images in turns.
    where = describe_environment(cfg.MODEL.DEVICE)["hardware"]
    saved = folder / f"speeds-{sha256(repr((marks, where)).encode()).hexdigest()[:16]}.json"
    if not saved.exists():
        sources = (record_source(shop.unreduced, r) for r in evaluation.records[:TIMED_IMAGES])
        write_json(saved, Contest([shop.entrant(one) for one in settings]).run(sources).seconds)
    seconds = json.loads(saved.read_bytes())
    changes = paired_changes(labelled_metrics(evaluation), [one.pop(TALLIES) for one in results])
    compared = []
    for setting, own, scores, result in zip(settings, seconds, changes, results, strict=True):
        check_scores(scores, result)
        speed = median(own), speed_up(seconds[0], own)
        compared.append((Result(setting.name, setting.family, *speed, scores), result))
    return compared


def _row(compared: Result, result: dict[str, Any], is_first: bool) -> dict[str, Any]:
    def shown(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    row = {"setting": compared.name}
    for name, value in headline_metrics(result).items():
        row[name] = f"{shown(value)} ({shown(result['published'].get(name))})"
        row[name] += "" if is_first else f"; {show_change(compared.scores[name])}"
    seconds = result["seconds_per_image"]
    row["speed-up"] = show_spread(compared.speed_up)
    return row | {f"{part} s": seconds[part] for part in ("backbone", "total")}
