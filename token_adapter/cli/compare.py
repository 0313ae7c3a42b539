"""`token-adapter compare`: the measured speed of several settings, beside their scores."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_photo_arguments, load_command
from token_adapter.cli.console import format_table, logging_to
from token_adapter.cli.report import format_objects, plot_names, write_report
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.study.comparison import Comparison
from token_adapter.d2.study.examples import Study
from token_adapter.d2.study.grids import parse_grid, usual_configs
from token_adapter.errors import InputError
from token_adapter.io.writing import Outputs
from token_adapter.study.plot import plot_score
from token_adapter.study.rows import as_csv, as_json
from token_adapter.study.table import show_change, shown_scores
from token_adapter.study.trial import Measurement

FORMAT, SHEET = 3, "compare.worst.jpg"
FILES = [f"compare.{suffix}" for suffix in ("md", "json", "csv", "tex", "png", "pdf")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_photo_arguments(parser, usual_limit="all")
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
    parser.add_argument("--no-gflops", action="store_true", help="leave the count of GFLOPs out")
    parser.add_argument("--output", type=Path, default=Path("output/compare"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, photos, overrides, inputs = load_command(args, needs_photos=False)
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    if args.peer and not whole_model:
        raise InputError("--peer needs a whole model")
    with Outputs(args.output, inputs) as outputs, logging_to(args.output / "log.txt"):
        study = Study(cfg, photos, args.limit, whole_model, args.threshold, args.metric)
        outputs.check(*FILES, SHEET, *plot_names("compare", (m.name for m in study.metrics)))
        comparison = Comparison(study)
        _add_candidates(comparison, cfg, args, overrides)
        rows, classes = comparison.run(with_gflops=not args.no_gflops), class_names(cfg)
        report = {
            "format": FORMAT,
            "scope": "model" if whole_model else "backbone",
            "precision": cfg.MODEL.PRECISION,
            "environment": study.environment,
            "images": rows[0].images,
            "batch": batch_size(cfg),
            "scored_against": study.scored_against,
            "classes": classes,
            "results": [as_json(row, classes) for row in rows],
        }
        outputs.write_json("compare.json", report)
        outputs.write_bytes("compare.csv", as_csv(rows))
        text = write_report(outputs, "compare", "compare", {"": rows}, _appendix(rows, classes))
        plot_score(rows, study.metric.name, outputs, plot_names("compare", [""]))
        outputs.remove(SHEET)
        if whole_model and len(rows) > 1:
            with outputs.writing(SHEET) as scratch:
                study.worst_sheet(comparison.worst_images()).save(scratch, quality=90)
    written = [name for name in (*FILES, SHEET) if (args.output / name).exists()]
    print(f"{text}\nSaved {', '.join(written)} and a plot per score in {args.output}")
    study.skipped.check()


def _add_candidates(
    comparison: Comparison, cfg: CfgNode, args: argparse.Namespace, overrides: Sequence[str]
) -> None:
    model = comparison.study.model
    grids = [parse_grid(cfg, text, comparison.depth, overrides) for text in args.setting]
    for config, note in chain(*grids):
        comparison.add(config, note)
    if not grids and not model.is_sealed:
        for config in usual_configs(cfg, model):
            comparison.add(config)
    elif not (grids or args.peer):
        raise InputError("name what to hold the ONNX file against, as --setting")
    sizes = [candidate.cfg.INPUT for candidate in comparison.candidates]
    scales = {size.SCALE_TEST for size in sizes if size.ZOOM == cfg.INPUT.ZOOM}
    if len({name.rpartition(":")[2] for name in args.peer}) < len(args.peer):
        raise InputError("the functions of --peer need different names")
    for name in args.peer:
        try:
            make = resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"--peer {name}: {error}. Name its file with --import") from error
        # A peer gets a separate model, which it may change.
        comparison.add_peer(name.rpartition(":")[2], make(load_model(comparison.cfg)))
    if not args.no_control and len(scales) == 1 and not model.is_sealed:
        comparison.add_controls()


def _appendix(rows: Sequence[Measurement], classes: Sequence[str]) -> str:
    """Return the tables of each row's lead over its control, and of the objects that it changed."""
    leads = [
        {"setting": row.name, "lead over": row.control}
        | {score: show_change(row.over_control[score]) for score in shown_scores(rows)}
        for row in rows
        if row.control
    ]
    text = f"\n{format_table(leads)}\n" if leads else ""
    return text + format_objects(rows[1:], classes)
