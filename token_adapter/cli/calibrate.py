"""`token-adapter calibrate`: what `focus` needs to know of a model, from a few photos."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from token_adapter.cli.arguments import add_config_arguments, load_command, positive_int
from token_adapter.d2 import load_model
from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.engine.importance import importance_maps
from token_adapter.d2.engine.loop import Input
from token_adapter.d2.modeling.hook import without_reduction
from token_adapter.errors import InputError, SkippedFiles
from token_adapter.io.photos import as_pixels, find_photos
from token_adapter.io.progress import progress
from token_adapter.io.writing import output_file
from token_adapter.patch.calibrate import calibrate
from token_adapter.setting import Setting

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
    cfg, sources, _, inputs = load_command(args)
    setting = Setting.from_config(cfg)
    if args.output.suffix != ".safetensors":
        raise InputError(f"name a .safetensors file for the calibration, not {args.output}")
    # The config may name the calibration that is about to be made, which is not read.
    inputs = [path for path in inputs if path != Path(cfg.MODEL.CALIBRATION).expanduser()]
    outputs, paths = output_file(args.output, inputs), find_photos(sources, args.limit)
    overrides = {f"MODEL.{key}": value for key, value in _PLAIN.items()}
    model = load_model(with_overrides(without_reduction(cfg), overrides))
    stages = {cfg.MODEL.TOKEN_ADAPTER.STAGE, *(span.stage for span in setting.spans)}
    skipped, photos = SkippedFiles(), progress(paths, unit="photo", leave=False)

    def load(path: Path) -> Input:
        return model.prepare(as_pixels(path)) | {"file_name": str(path)}

    run_each = partial(importance_maps, model, load=load, skipped=skipped)
    calibration = calibrate(model, photos, stage=sorted(stages), run=run_each)
    if args.trim:
        calibration = calibration.trimmed(setting.spans, bool(setting.encoder_r))
    outputs.write_bytes(args.output.name, calibration.to_bytes())
    print(
        f"Saved {args.output} ({args.output.stat().st_size / 1e6:.1f} MB, {calibration.photos} "
        "photos). Name it in MODEL.CALIBRATION."
    )
    skipped.check()
