"""`token-adapter tune`: the fastest setting within an accuracy budget, or the best at a speed."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from tqdm import tqdm

from token_adapter.cli.arguments import add_config_arguments, load_command_config
from token_adapter.cli.console import logging_to, print_table
from token_adapter.cli.photo_inputs import PhotoInputs, add_photo_arguments
from token_adapter.d2.config.loading import predicted_tasks, with_overrides
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.fingerprints import fingerprint, model_fingerprint
from token_adapter.d2.study.content import headline, task_metrics
from token_adapter.d2.study.sources import (
    Sources,
    labelled_metrics,
    photo_source,
    read_labels,
    record_source,
)
from token_adapter.d2.study.subject import ConfigSubject
from token_adapter.d2.study.tuned_files import TunedFiles
from token_adapter.errors import InputError
from token_adapter.measure.environment import describe_environment
from token_adapter.modeling.hook import spans_from_config
from token_adapter.reduction.table import METHODS
from token_adapter.study.candidates import AXES
from token_adapter.study.choices import Choice
from token_adapter.study.feature_error import feature_error
from token_adapter.study.lab import Lab
from token_adapter.study.notebook import Notebook
from token_adapter.study.reports import LEGEND, show_change, show_spread
from token_adapter.study.tuning import Tuned, Wish, find_setting

MOST_IMAGES, MOST_FOR_FEATURES = 250, 50  # the unreduced model's features are kept for each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True, photos_help="without any, DATASETS.TEST is scored")
    add_photo_arguments(
        parser, limit=None, usual=f"{MOST_IMAGES}; for a backbone, {MOST_FOR_FEATURES}"
    )
    wish = parser.add_mutually_exclusive_group(required=True)
    wish.add_argument("--max-drop", type=float, metavar="POINTS", help="of the task's score")
    wish.add_argument("--speedup", type=float, help="over the unreduced model")
    wish.add_argument("--latency-ms", type=float, metavar="MS", help="per image, on this device")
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
    wish = Wish(args.max_drop, args.speedup, args.latency_ms, seconds, args.search, args.methods)
    cfg, paths = load_command_config(args, needs_photos=False)
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    if not paths and not (whole_model and cfg.DATASETS.TEST):
        raise InputError("name photos: scoring a dataset needs a whole model and DATASETS.TEST")
    if not paths and args.size:
        raise InputError("--size is for photos, not for a dataset")
    with TunedFiles(args.output, cfg) as files, logging_to(files.log):
        lab, subject, inputs = _lab(args, cfg, paths, whole_model)
        hardware = describe_environment(cfg.MODEL.DEVICE)["hardware"]
        sources = (
            inspect.getsourcefile(inspect.getmodule(m.shrink) or inspect) for m in METHODS.values()
        )
        code = [Path(file) for file in sources if file and Path(file).is_file()]
        flags = lab.metric.name, args.size, args.threshold, whole_model, hardware
        key = fingerprint(model_fingerprint(subject.shop.cfg, subject.model), inputs, code, flags)
        lab.notebook = Notebook(files.notebook, key)
        if lab.notebook.resumed:
            print(f"Resuming with {lab.notebook.resumed} passes from {files.notebook}")
        own = Choice(tuple(spans_from_config(cfg)), cfg.MODEL.TOKEN_ADAPTER.ENCODER_R)
        tuned = find_setting(lab, wish, [own])

        against = "the labels" if lab.label else "the unreduced model"
        scope = f"the {'model' if whole_model else 'backbone'} on {hardware}"
        lines = _verdict(tuned, lab.metric.name, against, scope)
        written = files.save(subject, tuned, [*lines, *tuned.warnings], against)
    if tuned.frontier:
        print_table(
            [
                {
                    "setting": result.name,
                    "images": images,
                    "speed-up": show_spread(result.speed_up),
                    f"change of {lab.metric.name}": show_change(result.scores[lab.metric.name]),
                }
                for result, images in tuned.frontier
            ]
        )
        print(f"{LEGEND}\nThose figures are the search's own, and flatter the best of them.\n")
    print(*lines, f"Saved {', '.join(map(str, written))}", sep="\n")


def _lab(
    args: argparse.Namespace, cfg: CfgNode, paths: Sequence[Path], whole_model: bool
) -> tuple[Lab, ConfigSubject, object]:
    """Check the inputs before the model loads. The last result identifies them."""
    limit = args.limit or (MOST_IMAGES if whole_model else MOST_FOR_FEATURES)
    label: Callable[[Any], Any] | None = None
    if paths:
        photos = PhotoInputs(paths, limit, args.size).readable()
        headline(
            task_metrics(predicted_tasks(cfg)) if whole_model else [feature_error()], args.metric
        )
    else:
        most = args.limit or cfg.TEST.MAX_IMAGES or limit
        evaluation = Evaluation(
            with_overrides(cfg, {"TEST.MAX_IMAGES": most}), cfg.DATASETS.TEST[0]
        )
        headline(labelled_metrics(evaluation), args.metric)

    subject = ConfigSubject(cfg, whole_model)
    model = subject.shop.unreduced
    threshold = model.usual_threshold if args.threshold is None else args.threshold
    if paths:
        sources = Sources(partial(photo_source, model, size=args.size), photos)
        metrics = task_metrics(predicted_tasks(cfg), threshold)
        metrics = metrics if whole_model else [feature_error(attrgetter("features"))]
        identity: object = photos
    else:
        sources = Sources(partial(record_source, model), evaluation.records)
        metrics, identity = labelled_metrics(evaluation, threshold), evaluation.fingerprint(model)

        def label(source: Any) -> Any:
            return read_labels(evaluation, source.record)

    return (
        Lab(subject, sources, headline(metrics, args.metric), label, progress=_shown),
        subject,
        identity,
    )


def _shown(images: Sequence[int], text: str) -> Iterable[int]:
    print(f"{text}, on {len(images)} images", flush=True)
    return tqdm(images, unit="image", leave=False, disable=None)


def _verdict(tuned: Tuned, metric: str, against: str, scope: str) -> list[str]:
    choice, result = tuned.choice, tuned.confirmed
    if choice == Choice():
        return ["The best answer is to change nothing: the config is the unreduced model's."]
    change = result.scores[metric]
    lines = [
        f"{choice.name}: {show_spread(result.speed_up)} times as fast, "
        f"{1000 * result.seconds:.0f} ms, for {scope}.",
        f"Confirmed on {tuned.images} images, against {against}: {metric} "
        f"{change.score - change.change:.2f} becomes {change.score:.2f} ({show_change(change)}).",
    ]
    if not choice.reduces:
        means = ["a smaller picture"] * (choice.scale != 1) + [choice.precision]
        lines.append(f"The best answer is {' in '.join(filter(None, means))}, with all its tokens.")
    return lines
