"""`token-adapter compare`: the measured speed of several settings, beside their scores."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_photo_arguments, load_command
from token_adapter.cli.console import format_table, logging_to
from token_adapter.cli.report import plot_names, write_report
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.evaluation.scores import changes_metric, headline
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.study.comparison import Comparison, has_network
from token_adapter.d2.study.examples import StudyData
from token_adapter.d2.study.grids import parse_grid, stack_depth, usual_configs
from token_adapter.errors import InputError
from token_adapter.io.spreadsheets import csv_bytes
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.study.reports import OBJECTS_LEGEND, as_json, object_rows, show_change
from token_adapter.study.rows import as_row
from token_adapter.study.table import shown_scores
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
    cfg, named, overrides, inputs = load_command(args, needs_photos=False)
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    if not named and args.size:
        raise InputError("--size is for photos, not for a dataset")
    if args.peer and not whole_model:
        raise InputError("--peer needs a whole model")
    with Outputs(args.output, inputs) as outputs, logging_to(args.output / "log.txt"):
        data = StudyData(cfg, named, args.limit, whole_model)
        outputs.check(*FILES, SHEET, *plot_names("compare", (m.name for m in data.metrics())))
        metric = headline(data.metrics(), args.metric).name
        comparison = Comparison(cfg, whole_model, data.skipped)
        _add_candidates(comparison, cfg, args, overrides)
        model, candidates = comparison.unreduced, comparison.candidates
        has_files = any(candidate.model and candidate.model.is_sealed for candidate in candidates)
        if has_files and (args.size or not whole_model):
            raise InputError("an ONNX file runs whole, on the photo: leave --size and --scope out")
        examples = data.examples(model, args.size, keeps_size=has_files)
        sizes = [candidate.cfg.INPUT for candidate in candidates if candidate.cfg]
        scales = {size.SCALE_TEST for size in sizes if size.ZOOM == cfg.INPUT.ZOOM}
        if not args.no_control and len(scales) == 1 and not model.is_sealed:
            comparison.add_controls(examples)
        threshold = model.usual_threshold if args.threshold is None else args.threshold
        if data.evaluation:
            changes = changes_metric(data.tasks, threshold)
            rows = comparison.with_labels(data.evaluation, more=changes)
        else:
            rows = comparison.without_labels(examples, threshold)
        report = {
            "format": FORMAT,
            "scope": "model" if whole_model else "backbone",
            "precision": cfg.MODEL.PRECISION,
            "environment": describe_environment(cfg.MODEL.DEVICE),
            "images": rows[0].images,
            "batch": batch_size(cfg),
            "scored_against": data.scored_against,
            "classes": class_names(cfg),
        }
        _save_figures(outputs, report, rows)
        if not args.no_gflops:  # after saving, so that a model that cannot be counted loses nothing
            rows = comparison.with_gflops(rows)
            _save_figures(outputs, report, rows)
        appendix = _appendix(rows, report["classes"])
        text = write_report(outputs, "compare", "compare", {"": rows}, appendix)
        for name in plot_names("compare", [metric]):
            outputs.write_bytes(f"compare{Path(name).suffix}", (args.output / name).read_bytes())
        outputs.remove(SHEET)
        written = list(FILES)
        if whole_model and len(rows) > 1:
            with outputs.writing(SHEET) as scratch:
                comparison.worst_sheet(metric, threshold).save(scratch, quality=90)
            written.append(SHEET)
    print(f"{text}\nSaved {', '.join(written)} and a plot per score in {args.output}")
    data.skipped.check()


def _add_candidates(
    comparison: Comparison, cfg: CfgNode, args: argparse.Namespace, overrides: Sequence[str]
) -> None:
    def depth(config: CfgNode) -> int:
        return stack_depth(config, comparison.variants(config).model)

    grids = [parse_grid(cfg, text, depth, overrides) for text in args.setting]
    for grid in grids:
        for config, note in grid:
            comparison.add(config, note)
    if not grids and has_network(comparison.candidates[0]):
        for config in usual_configs(cfg, comparison.unreduced):
            comparison.add(config)
    elif not (grids or args.peer):
        raise InputError("name what to hold the ONNX file against, as --setting")
    if len({name.rpartition(":")[2] for name in args.peer}) < len(args.peer):
        raise InputError("the functions of --peer need different names")
    for name in args.peer:
        try:
            make = resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"--peer {name}: {error}. Name its file with --import") from error
        # A peer gets a separate model, which it may change.
        comparison.add_peer(name.rpartition(":")[2], make(load_model(comparison.cfg)))


def _save_figures(outputs: Outputs, report: dict[str, Any], rows: Sequence[Measurement]) -> None:
    results = [as_json(row, report["classes"]) for row in rows]
    outputs.write_json("compare.json", report | {"results": results})
    outputs.write_bytes("compare.csv", csv_bytes(list(map(as_row, rows))))


def _appendix(rows: Sequence[Measurement], classes: Sequence[str]) -> str:
    """Return the tables of each row's lead over its control, and of the objects that it changed."""
    leads = [
        {"setting": row.name, "lead over": row.control}
        | {score: show_change(row.over_control[score]) for score in shown_scores(rows)}
        for row in rows
        if row.control
    ]
    text = f"\n{format_table(leads)}\n" if leads else ""
    if objects := object_rows(rows[1:], classes):
        text += f"\n{format_table(objects)}\n\n{OBJECTS_LEGEND}\n"
    return text
