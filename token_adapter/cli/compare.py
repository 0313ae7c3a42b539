"""`token-adapter compare`: the measured speed of several settings, beside their scores."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import chain
from operator import or_
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_photo_arguments, load_command
from token_adapter.cli.console import format_table, logging_to
from token_adapter.d2.data.classes import class_names
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.evaluation.scores import SCORES, changes_metric, headline
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.study.ablation import paper_rows, plot_by_stage, plot_files, setting_columns
from token_adapter.d2.study.comparison import Comparison, Row, shown_metrics
from token_adapter.d2.study.examples import Photos, StudyData
from token_adapter.d2.study.grids import parse_grid, stack_depth, usual_contenders
from token_adapter.errors import InputError
from token_adapter.io.photos import readable_photos
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.metrics.features import FEATURE_ERROR
from token_adapter.study import reports
from token_adapter.study.trial import Result

FORMAT, SHEET = 2, "compare.worst.jpg"
FILES = [f"compare.{suffix}" for suffix in ("md", "json", "csv", "tex", "png", "pdf")]
PLOTS = plot_files("compare", [*SCORES, FEATURE_ERROR])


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
    parser.add_argument(
        "--statistics", type=Path, metavar="FOLDER", help="photos that standardise the features"
    )
    parser.add_argument("--output", type=Path, default=Path("output/compare"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, named, overrides, inputs = load_command(args, needs_photos=False)
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    if not named and (args.size or args.statistics):
        raise InputError("--size and --statistics are for photos, not for a dataset")
    if args.peer and not whole_model:
        raise InputError("--peer needs a whole model")
    with Outputs(args.output, inputs) as outputs, logging_to(args.output / "log.txt"):
        outputs.check(*FILES, SHEET, *chain(*PLOTS.values()))
        data = StudyData(cfg, named, args.limit, whole_model)
        metric = headline(data.metrics(), args.metric).name
        comparison = Comparison(cfg, whole_model)
        _add_contenders(comparison, cfg, args, overrides)
        model, members = comparison.unreduced, comparison.members
        has_files = any(one.model and one.model.is_sealed for one in members)
        if has_files and (args.size or not whole_model):
            raise InputError("an ONNX file runs whole, on the photo: leave --size and --scope out")
        examples = data.examples(model, args.size, keeps_size=has_files)
        sizes = [one.cfg.INPUT for one in members if one.cfg]
        scales = {one.SCALE_TEST for one in sizes if one.ZOOM == cfg.INPUT.ZOOM}
        if not args.no_control and len(scales) == 1 and members[0].is_open:
            comparison.add_controls(examples)
        threshold = model.usual_threshold if args.threshold is None else args.threshold
        if data.evaluation:
            changes = changes_metric(data.tasks, threshold)
            rows = comparison.with_labels(data.evaluation, more=changes)
        else:
            others = readable_photos([args.statistics] if args.statistics else [])
            rows = comparison.without_labels(examples, threshold, Photos(model, others, args.size))
        report = {
            "format": FORMAT,
            "scope": "model" if whole_model else "backbone",
            "precision": cfg.MODEL.PRECISION,
            "environment": describe_environment(cfg.MODEL.DEVICE),
            "images": len(examples),
            "batch": batch_size(cfg),
            "scored_against": data.scored_against,
            "classes": class_names(cfg),
        }
        columns = [setting_columns(one.cfg, one.model) for one in members]
        text = _save(outputs, report, rows, columns, metric)
        _plot(outputs, [row.result for row in rows], columns, metric, data.scored_against)
        outputs.remove(SHEET)
        if has_sheet := whole_model and len(rows) > 1:
            with outputs.writing(SHEET) as scratch:
                comparison.worst_sheet(metric, threshold).save(scratch, quality=90)
        if not args.no_gflops:  # last, so that a model that cannot be counted loses no result
            text = _save(
                outputs, report, comparison.with_gflops(rows, examples[0]), columns, metric
            )
    saved = ", ".join(FILES + [SHEET] * has_sheet)
    print(f"{text}\nSaved {saved} and a plot per score in {args.output}")


def _add_contenders(
    comparison: Comparison, cfg: CfgNode, args: argparse.Namespace, overrides: Sequence[str]
) -> None:
    def depth(own: CfgNode) -> int:
        return stack_depth(own, comparison.variants(own).model)

    chosen = [one for text in args.setting for one in parse_grid(cfg, text, depth, overrides)]
    if not (chosen or args.peer or comparison.members[0].is_open):
        raise InputError("name what to hold the ONNX file against, as --setting")
    usual = (
        usual_contenders(cfg, comparison.unreduced)
        if comparison.members[0].is_open and not chosen
        else []
    )
    for contender in chosen + usual:
        comparison.add(contender)
    if len({name.rpartition(":")[2] for name in args.peer}) < len(args.peer):
        raise InputError("the functions of --peer need different names")
    for name in args.peer:
        try:
            make = resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"--peer {name}: {error}. Name its file with --import") from error
        # It gets a copy of its own, which it may change.
        comparison.add_peer(name.rpartition(":")[2], make(load_model(comparison.cfg)))


def _save(
    outputs: Outputs,
    report: dict[str, Any],
    rows: Sequence[Row],
    columns: Sequence[Record],
    metric: str,
) -> str:
    """Write the files, and return the table with its heading and legend."""
    results = [row.result for row in rows]
    table, sheet = reports.table_rows(results, shown_metrics(results[0])), []
    speeds = [{"GFLOPs": row.gflops, "im/s": 1 / row.result.seconds} for row in rows]
    scores = [{n: one.scores[n].score for n in shown_metrics(one)} for one in results]
    printed = paper_rows(results, columns, [*map(or_, scores, speeds)])
    for row, shown, own, speed in zip(rows, table, columns, speeds, strict=True):
        sheet.append(reports.csv_row(row.result) | {"GFLOPs": row.gflops, "control": row.control})
        sheet[-1] |= reports.csv_changes(row.over_control, " over control") | own | speed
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
    if objects := reports.object_rows(results[1:], report["classes"]):
        text += f"\n{format_table(objects)}\n\n{reports.OBJECTS_LEGEND}\n"
    listed = [row.as_json(report["classes"]) for row in rows]
    outputs.write_json("compare.json", report | {"results": listed})
    outputs.write_text("compare.md", f"{text}\n{format_table(printed)}\n")
    outputs.write_text("compare.tex", reports.format_latex(printed))
    outputs.write_text("compare.csv", reports.format_csv(sheet))
    return text


def _plot(
    outputs: Outputs, results: list[Result], columns: Sequence[Record], metric: str, against: str
) -> None:
    files = {score: PLOTS[score] for score in shown_metrics(results[0])}
    files[metric] = [*files.get(metric, ()), "compare.png", "compare.pdf"]
    for name in {*chain(*PLOTS.values())} - {*chain(*files.values())}:  # of an earlier comparison
        outputs.remove(name)
    plot_by_stage(outputs, files, results, columns, f"{{}}, against {against}")
