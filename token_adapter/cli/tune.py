"""`token-adapter tune`: the fastest setting within an accuracy budget, or the best at a speed."""

from __future__ import annotations

import argparse
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_photo_arguments, load_command
from token_adapter.cli.console import logging_to, print_table
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.evaluation.scores import changes_metric, headline
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.modeling.hook import without_reduction
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.d2.study.examples import StudyData, config_variants
from token_adapter.d2.study.tuned_files import TunedFiles
from token_adapter.d2.study.worst import MOST_ROWS, worst_sheet
from token_adapter.errors import InputError
from token_adapter.io.resume import ResumeLog, resume_key
from token_adapter.measure.environment import describe_environment
from token_adapter.reduction.methods import METHODS
from token_adapter.setting import Setting
from token_adapter.study.candidates import AXES
from token_adapter.study.reports import OBJECTS_LEGEND, object_rows, show_change, show_spread
from token_adapter.study.screening import Screening
from token_adapter.study.trial import Measurement
from token_adapter.study.tune import Goal, Tuned, find_setting

MOST_IMAGES, MOST_FOR_FEATURES = 250, 50  # the unreduced model's features are kept for each
LEGEND = """\
A change has its 95% interval; ~ marks one inside it, and ? one from too few images. A speed-up is
the median over images, with its quartiles. These are the search's figures, and flatter its best.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_photo_arguments(parser, f"{MOST_IMAGES}; for a backbone, {MOST_FOR_FEATURES}")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--max-drop", type=float, metavar="POINTS", help="of the task's score")
    goal.add_argument("--speedup", type=float, help="over the unreduced model")
    goal.add_argument("--latency-ms", type=float, metavar="MS", help="per image, on this device")
    parser.add_argument("--time-limit", type=float, metavar="MINUTES", help="run again to go on")
    parser.add_argument(
        "--search", type=_words, default=AXES, help=f"what may change (default: {','.join(AXES)})"
    )
    parser.add_argument("--methods", type=_words, help="such as adaptive,focus (default: all)")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("output/tuned.yaml"),
        metavar="YAML",
        help="the config to write or, without a suffix, a model folder",
    )


def _words(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",")]


def run(args: argparse.Namespace) -> None:
    seconds = None if args.time_limit is None else 60 * args.time_limit
    goal = Goal(args.max_drop, args.speedup, args.latency_ms, seconds, args.search, args.methods)
    cfg, named, _, inputs = load_command(args, needs_photos=False)
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    if not named and args.size:
        raise InputError("--size is for photos, not for a dataset")
    is_possible = {"encoder": whole_model, "int8": not cfg.MODEL.COMPILE}
    goal = replace(goal, left_out=[name for name in is_possible if not is_possible[name]])
    if architecture(cfg).is_sealed:
        raise InputError("an ONNX file's setting is fixed: tune the config that it was made from")
    files = TunedFiles(args.output, cfg, inputs)
    with files.outputs, logging_to(files.log):
        usual = MOST_IMAGES if whole_model else MOST_FOR_FEATURES
        limit = args.limit or (not named and cfg.TEST.MAX_IMAGES) or usual
        data = StudyData(cfg, named, limit, whole_model)
        headline(data.metrics(), args.metric)  # before the model loads
        trial = _screening(args, cfg, data, files.passes)
        configured = replace(Setting.from_config(cfg), every_block=trial.base.every_block)
        tuned = find_setting(trial, goal, cfg.MODEL.TOKEN_ADAPTER.STAGE, [configured])
        hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
        scope = f"the {'model' if whole_model else 'backbone'} on {hardware}"
        lines = _verdict(tuned, trial.base, data.scored_against, scope)
        files.save_setting(cfg, trial.variants.model, tuned, [*lines, *tuned.warnings])
        sheet, names = None, class_names(cfg)
        if whole_model and tuned.choice != trial.base:
            unreduced, chosen = map(trial.variants.candidate, (trial.base, tuned.choice))
            picks = [(chosen, trial.inputs[image]) for image in tuned.worst[:MOST_ROWS]]
            sheet = worst_sheet(unreduced, picks, _threshold(args, trial.variants.model))
        files.save_report(tuned, data.scored_against, names, sheet)

    if tuned.frontier:
        print_table(list(map(_row, tuned.frontier)))
        print(LEGEND)
    print(*lines, sep="\n")
    if sheet and (objects := object_rows([tuned.confirmed], names)):
        print_table(objects)
        print(f"{OBJECTS_LEGEND}\n")
    print(f"Saved {', '.join(map(str, files.written()))}")
    data.skipped.check()


def _row(measured: Measurement) -> dict[str, Any]:
    row = {
        "setting": measured.name,
        "images": measured.images,
        "speed-up": show_spread(measured.speed_up),
    }
    row |= {f"change of {name}": show_change(change) for name, change in measured.scores.items()}
    return row | ({"bursts": measured.objects.bursts} if measured.objects else {})


def _threshold(args: argparse.Namespace, model: Any) -> float:
    return model.usual_threshold if args.threshold is None else args.threshold


def _screening(args: argparse.Namespace, cfg: CfgNode, data: StudyData, log: Path) -> Screening:
    variants, evaluation = config_variants(cfg, bool(data.tasks)), data.evaluation
    model: Any = variants.model
    threshold = _threshold(args, model)
    metric = headline(data.metrics(threshold), args.metric)
    examples = data.examples(model, args.size)
    methods = [
        inspect.getsourcefile(inspect.getmodule(m.shrink) or inspect) for m in METHODS.values()
    ]
    hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
    flags = metric.name, args.size, threshold, data.tasks, hardware, batch_size(cfg)
    key = resume_key(model, without_reduction(cfg), examples.records, methods, flags)
    if passes := ResumeLog(log, key):
        print(f"Resuming with {len(passes)} passes from {log}")
    label = (lambda example: evaluation.labels(example.record)) if evaluation else None
    changes = next(iter(changes_metric(data.tasks, threshold)), None)
    batches = examples.batches(batch_size(cfg))
    return Screening(variants, examples, metric, label, passes, changes, batches, data.skipped)


def _verdict(tuned: Tuned, base: Setting, against: str, scope: str) -> list[str]:
    choice, measured = tuned.choice, tuned.confirmed
    best = "The best answer" if tuned.is_searched else "The best so far"
    lines = [] if tuned.is_searched else ["No verdict, as time ran out. Run it again to go on."]
    if choice == base:
        return [*lines, f"{best} is to change nothing: the config is the unreduced model's."]
    ((metric, change),) = measured.scores.items()
    lines += [
        f"{choice.name}: {show_spread(measured.speed_up)} times as fast, "
        f"{1000 * measured.seconds:.0f} ms, for {scope}.",
        f"{'Confirmed on' if tuned.is_confirmed else 'Not confirmed: on only'} {measured.images} "
        f"images, against {against}: {metric} {change.score - change.change:.2f} becomes "
        f"{change.score:.2f} ({show_change(change)}).",
    ]
    if not choice.reduces:
        means = []
        if choice.scale != base.scale:
            means.append("a smaller picture, zoomed" if choice.zoom else "a smaller picture")
        if choice.precision != base.precision:
            means.append(choice.precision)
        lines.append(f"{best} is {' in '.join(means)}, with all its tokens.")
    return lines
