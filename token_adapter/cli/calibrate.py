"""`token-adapter calibrate`: what `focus` and int8 need to know of a model, from a few photos."""

from __future__ import annotations

import argparse
from pathlib import Path

from token_adapter.calibrating import calibrate
from token_adapter.cli.arguments import add_config_arguments, load_command_config, positive_int
from token_adapter.cli.photo_inputs import PhotoInputs
from token_adapter.d2 import load_model
from token_adapter.d2.config.loading import with_overrides
from token_adapter.errors import InputError
from token_adapter.files import refuse_foreign
from token_adapter.hosts.calibration import is_calibration
from token_adapter.modeling.hook import spans_from_config, without_reduction

_PLAIN = {"PRECISION": "fp32", "CALIBRATION": "", "COMPILE": False, "CUDA_GRAPHS": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True, photos_help="40 to 100, with no labels")
    parser.add_argument(
        "--limit", type=positive_int, default=100, help="most photos (default: 100)"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("output/calibration.safetensors"), metavar="FILE"
    )
    parser.add_argument(
        "--trim", action="store_true", help="keep only what the config's own spans need"
    )


def run(args: argparse.Namespace) -> None:
    cfg, sources = load_command_config(args)
    spans, own = spans_from_config(cfg), cfg.MODEL.TOKEN_ADAPTER
    if args.output.suffix != ".safetensors":
        raise InputError(f"name a .safetensors file for the calibration, not {args.output}")
    refuse_foreign(args.output, is_calibration)
    photos = PhotoInputs(sources, args.limit, None)
    photos.readable()  # before the model loads
    overrides = {f"MODEL.{key}": value for key, value in _PLAIN.items()}
    model = load_model(with_overrides(without_reduction(cfg), overrides))
    stages = {own.STAGE, *(span.stage for span in spans)}
    calibration = calibrate(model, photos.items(model), stage=sorted(stages))
    if args.trim:
        calibration = calibration.for_spans(spans, encoder=bool(own.ENCODER_R))
    calibration.save(args.output)
    print(
        f"Saved {args.output} ({args.output.stat().st_size / 1e6:.1f} MB, {calibration.photos} "
        "photos). Name it in MODEL.CALIBRATION."
    )
