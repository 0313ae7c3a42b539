"""`token-adapter compare`: the measured speed of several settings, beside their scores."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tqdm import tqdm

from token_adapter.cli.arguments import add_config_arguments, load_command_config
from token_adapter.cli.console import format_table, logging_to
from token_adapter.cli.photo_inputs import PhotoInputs, add_photo_arguments
from token_adapter.d2.config.loading import predicted_tasks
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.models import load_model
from token_adapter.d2.outputs import Outputs
from token_adapter.d2.study.comparison import Comparison, Peer, Row, shown_metrics
from token_adapter.d2.study.content import headline, task_metrics
from token_adapter.d2.study.grids import parse_grid
from token_adapter.d2.study.settings import stack_depth, usual_settings
from token_adapter.d2.study.sources import labelled_metrics, record_source
from token_adapter.d2.study.workshop import Workshop
from token_adapter.errors import InputError
from token_adapter.measure.environment import describe_environment
from token_adapter.study import reports
from token_adapter.study.controls import PILOT_PASSES
from token_adapter.study.feature_error import feature_error
from token_adapter.study.plot import Point, plot_points

FORMAT = 2
FILES = [f"compare.{suffix}" for suffix in ("md", "json", "csv", "png", "pdf")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True, photos_help="without any, DATASETS.TEST is scored")
    add_photo_arguments(parser, limit=None)
    parser.add_argument(
        "--setting",
        action="append",
        default=[],
        help="such as METHOD=adaptive,L_B=9,L_M=9,R=0.3, a grid such as METHOD=lines,adaptive,"
        "L_M=2:6:2,L_A=0, PRECISION=int8, SCALE=0.8, or a config; may be repeated",
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="takes the unreduced model, and returns a function from an input to an output",
    )
    parser.add_argument("--no-control", action="store_true", help="add no smaller inputs")
    parser.add_argument("--no-gflops", action="store_true", help="save a slow pass per setting")
    parser.add_argument(
        "--statistics", type=Path, metavar="FOLDER", help="photos that standardise the features"
    )
    parser.add_argument("--output", type=Path, default=Path("output/compare"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, paths = load_command_config(args, needs_photos=False)
    shop = Workshop(cfg, whole_model=bool(cfg.MODEL.WEIGHTS) and args.scope == "model")
    if not paths and not (shop.whole_model and cfg.DATASETS.TEST):
        raise InputError("name photos: scoring a dataset needs a whole model and DATASETS.TEST")
    if not paths and (args.size or args.statistics or args.threshold is not None):
        raise InputError("--size, --statistics and --threshold are for photos, not for a dataset")
    if args.peer and not shop.whole_model:
        raise InputError("--peer needs a whole model")
    with _outputs(args.output) as outputs, logging_to(args.output / "log.txt"):
        outputs.check(*FILES)
        if paths:
            photos = PhotoInputs(paths, args.limit, args.size)
            population = PhotoInputs([args.statistics] if args.statistics else [], None, args.size)
            images = len(photos.readable())
            metrics = task_metrics(predicted_tasks(cfg)) if shop.whole_model else [feature_error()]
        else:
            cfg.TEST.MAX_IMAGES = shop.cfg.TEST.MAX_IMAGES = args.limit or cfg.TEST.MAX_IMAGES
            evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0])  # checks it before the model loads
            images, metrics = len(evaluation.records), labelled_metrics(evaluation)
        metric = headline(metrics, args.metric).name
        overrides = [word for word in args.opts if Path(word) not in paths]
        chosen = [
            setting
            for text in args.setting
            for setting in parse_grid(
                cfg, text, lambda own: stack_depth(own, shop.loaded(own)), overrides
            )
        ]
        peers = {name.rpartition(":")[2]: _peer(name, shop) for name in args.peer}
        if len(peers) < len(args.peer):
            raise InputError("the functions of --peer need different names")
        model = shop.unreduced
        settings = chosen or usual_settings(cfg, model)
        comparison = Comparison(shop, settings, peers)

        if paths:
            sources = photos.sources(model)
        else:
            records = tqdm(evaluation.records, unit="image", leave=False)
            sources = (record_source(model, record) for record in records)
        first = list(islice(sources, PILOT_PASSES))
        if not args.no_control and all(setting.scale == 1 for setting in settings):
            comparison.add_controls(first)
        if paths:
            threshold = model.usual_threshold if args.threshold is None else args.threshold
            others = population.sources(model)
            rows = comparison.without_labels(chain(first, sources), threshold, others)
        else:
            rows = comparison.with_labels(evaluation, chain(first, sources))
        report = {
            "format": FORMAT,
            "scope": "model" if shop.whole_model else "backbone",
            "precision": cfg.MODEL.PRECISION,
            "environment": describe_environment(cfg.MODEL.DEVICE),
            "images": images,
            "scored_against": "the unreduced model" if paths else "the labels",
        }
        text = _save(outputs, report, rows, metric)
        if not args.no_gflops:  # last, so that a model that cannot be traced loses no result
            text = _save(outputs, report, comparison.gflops(rows, first[0]), metric)
    print(f"{text}\nSaved {', '.join(FILES)} in {args.output}")


def _outputs(folder: Path) -> Outputs:
    """The first release kept no ledger, and wrote three files together."""
    earlier = [folder / f"compare.{suffix}" for suffix in ("json", "md", "png")]
    is_earlier = all(path.is_file() for path in earlier) and earlier[0].read_bytes().startswith(
        b'{\n  "scope"'
    )
    return Outputs(folder, lambda path: is_earlier and path in earlier)


def _peer(name: str, shop: Workshop) -> Peer:
    try:
        make = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--peer {name}: {error}. Name its file with --import") from error
    return make(load_model(shop.cfg))  # its own copy, which it may change


def _save(outputs: Outputs, report: dict[str, Any], rows: Sequence[Row], metric: str) -> str:
    """Write the files, and return the table with its heading and legend."""
    results = [row.result for row in rows]
    table, sheet = reports.table_rows(results, shown_metrics(results[0])), []
    for row, shown in zip(rows, table, strict=True):
        sheet.append(reports.csv_row(row.result) | {"GFLOPs": row.gflops, "control": row.control})
        sheet[-1] |= reports.csv_changes(row.over_control, " over control")
        if row.gflops is not None:
            shown["GFLOPs"] = row.gflops
        if row.control:
            change = reports.show_change(row.over_control[metric])
            shown[f"{metric} over the smaller input"] = f"{change} ({row.control})"
    text = (
        f"{report['scope']}, {report['precision']}, on {report['environment']['hardware']}; "
        f"{report['images']} images, scored against {report['scored_against']}\n\n"
        f"{format_table(table)}\n\n{reports.LEGEND}\n"
    )
    outputs.write_json("compare.json", report | {"results": [row.as_json() for row in rows]})
    outputs.write_text("compare.md", text)
    outputs.write_text("compare.csv", reports.format_csv(sheet))
    label = f"{metric}, against {report['scored_against']}"
    with outputs.replacing("compare.png") as png, outputs.replacing("compare.pdf") as pdf:
        plot_points([Point.of(result, metric) for result in results], label, [png, pdf])
    return text
