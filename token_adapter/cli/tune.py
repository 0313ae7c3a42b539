"""`token-adapter tune`: find the least damaging setting that reaches a speed-up on this device."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_config_arguments, load_command_config
from token_adapter.cli.console import print_table
from token_adapter.cli.photo_inputs import PhotoInputs, add_photo_arguments
from token_adapter.d2.models import load_model_or_backbone
from token_adapter.d2.study.settings import Setting, last_blocks, stack_depth
from token_adapter.errors import InputError
from token_adapter.files import write_text
from token_adapter.measure.environment import describe_environment
from token_adapter.modeling.hook import describe_reduction, without_reduction
from token_adapter.study.search import Candidate, Outcome, least_damaging, search
from token_adapter.study.trial import Trial

ROUGH_PHOTOS, FEWEST_TIMINGS = 3, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True)
    add_photo_arguments(parser, limit=8)
    parser.add_argument("--speedup", type=float, required=True, help="over the unreduced model")
    parser.add_argument("--output", type=Path, default=Path("output/tuned.yaml"), metavar="YAML")


def run(args: argparse.Namespace) -> None:
    if not args.speedup > 1:
        raise InputError(f"--speedup must be above 1, got {args.speedup}")
    cfg, sources = load_command_config(args)
    photos = PhotoInputs(sources, args.limit, args.size)
    model = load_model_or_backbone(cfg)
    items, depth = list(photos.items(model)), stack_depth(cfg, model)
    items *= -(-FEWEST_TIMINGS // len(items))
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"

    def config_of(candidate: Candidate) -> CfgNode:
        return last_blocks(cfg, depth, candidate.blocks, METHOD=candidate.method, R=candidate.ratio)

    def measure(candidates: Sequence[Candidate], rough: bool) -> list[Outcome]:
        print(f"{'Timing' if rough else 'Measuring'} {len(candidates)} settings", flush=True)
        settings = map(Setting, [without_reduction(cfg), *map(config_of, candidates)])
        trial = Trial(model, list(settings), whole_model)
        _, *results = (
            trial.speed_alone(items[:ROUGH_PHOTOS]) if rough else trial.without_labels(items)
        )
        return [
            Outcome(candidate, result["speed_up"], result.get("feature_error", 0.0))
            for candidate, result in zip(candidates, results, strict=True)
        ]

    outcomes = sorted(search(measure, depth, args.speedup), key=lambda outcome: outcome.error)
    names = {outcome: describe_reduction(config_of(outcome.candidate)) for outcome in outcomes}
    print_table(
        [{"setting": names[o], "speed-up": o.speed_up, "feature error": o.error} for o in outcomes]
    )
    best = least_damaging(outcomes, args.speedup)
    if best is None:
        fastest = max(outcomes, key=lambda outcome: outcome.speed_up)
        raise InputError(
            f"{args.speedup:g}x is out of reach here: the fastest setting gives "
            f"{fastest.speed_up:.2f}x. Try MODEL.PRECISION bf16, ENCODER_R, or a smaller input"
        )
    note = (
        f"{names[best]}: {best.speed_up:.2f}x for the {'model' if whole_model else 'backbone'} on "
        f"{describe_environment(cfg.MODEL.DEVICE)['hardware']}, feature error {best.error:.2f}"
    )
    tuned = config_of(best.candidate)
    del tuned.MODEL["DEVICE"]  # so that the file also opens on a machine without this one
    write_text(args.output, f"# {note}\n{tuned.dump()}")
    print(f"{note}\nSaved {args.output}")
