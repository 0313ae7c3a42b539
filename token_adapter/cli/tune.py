"""`token-adapter tune`: the fastest setting within an accuracy budget, or the best at a speed."""

from __future__ import annotations

import argparse
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from token_adapter.cli.arguments import add_photo_arguments, load_command
from token_adapter.cli.console import logging_to, print_table
from token_adapter.cli.report import format_objects
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.d2.study.examples import Study
from token_adapter.d2.study.tuned_files import TunedFiles
from token_adapter.errors import InputError
from token_adapter.reduction.methods import METHODS
from token_adapter.setting import Setting
from token_adapter.study.candidates import AXES
from token_adapter.study.screening import Screening
from token_adapter.study.table import show_change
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
    cfg, photos, _, inputs = load_command(args, needs_photos=False)
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    is_possible = {"encoder": whole_model, "int8": not cfg.MODEL.COMPILE}
    goal = replace(goal, left_out=[name for name in is_possible if not is_possible[name]])
    if architecture(cfg).is_sealed:
        raise InputError("an ONNX file's setting is fixed: tune the config that it was made from")
    files = TunedFiles(args.output, cfg, inputs)
    with files.outputs, logging_to(files.log):
        usual = MOST_IMAGES if whole_model else MOST_FOR_FEATURES
        limit = args.limit or (not photos and cfg.TEST.MAX_IMAGES) or usual
        study = Study(cfg, photos, limit, whole_model, args.threshold, args.metric)
        trial = _screening(study, files.passes)
        configured = replace(Setting.from_config(cfg), every_block=trial.base.every_block)
        tuned = find_setting(trial, goal, cfg.MODEL.TOKEN_ADAPTER.STAGE, [configured])
        verdict = _verdict(tuned, study)
        files.save_setting(cfg, study.model, tuned, [*verdict, *tuned.warnings])
        files.save_report(study, tuned)

    if tuned.frontier:
        print_table(list(map(_row, tuned.frontier)))
        print(LEGEND)
    print(*verdict, sep="\n")
    if tuned.choice != trial.base:
        print(format_objects([tuned.confirmed], class_names(cfg)))
    print(f"Saved {', '.join(map(str, files.written()))}")
    study.skipped.check()


def _row(measured: Measurement) -> dict[str, Any]:
    row = {"setting": measured.name, "images": measured.images, "speed-up": _speed_up(measured)}
    row |= {f"change of {name}": show_change(change) for name, change in measured.scores.items()}
    return row | ({"bursts": measured.objects.bursts} if measured.objects else {})


def _speed_up(measured: Measurement) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*measured.speed_up)


def _screening(study: Study, log: Path) -> Screening:
    sources = [inspect.getfile(inspect.getmodule(m) or inspect) for m in METHODS.values()]
    if passes := study.resume_log(log, study.metric.name, sources):
        print(f"Resuming with {len(passes)} passes from {log}")
    scoring = study.variants, study.examples, study.metric, study.label
    changes = next(iter(study.changes), None)
    return Screening(*scoring, passes, changes, study.batches(), study.skipped)


def _verdict(tuned: Tuned, study: Study) -> list[str]:
    choice, measured, base = tuned.choice, tuned.confirmed, study.variants.base
    scope = f"the {'model' if study.whole_model else 'backbone'} on {study.environment['hardware']}"
    best = "The best answer" if tuned.is_searched else "The best so far"
    lines = [] if tuned.is_searched else ["No verdict, as time ran out. Run it again to go on."]
    if choice == base:
        return [*lines, f"{best} is to change nothing: the config is the unreduced model's."]
    ((metric, change),) = measured.scores.items()
    lines += [
        f"{choice.name}: {_speed_up(measured)} times as fast, "
        f"{1000 * measured.seconds:.0f} ms, for {scope}.",
        f"{'Confirmed on' if tuned.is_confirmed else 'Not confirmed: on only'} {measured.images} "
        f"images, against {study.scored_against}: {metric} "
        f"{change.score - change.change:.2f} becomes {change.score:.2f} ({show_change(change)}).",
    ]
    if not choice.reduces:
        means = []
        if choice.scale != base.scale:
            means.append("a smaller picture, zoomed" if choice.zoom else "a smaller picture")
        if choice.precision != base.precision:
            means.append(choice.precision)
        lines.append(f"{best} is {' in '.join(means)}, with all its tokens.")
    return lines
