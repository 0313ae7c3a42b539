"""`token-adapter export`: a ready model, the bare network or its backbone, as an ONNX file."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from detectron2.config import CfgNode
from PIL import Image

from token_adapter.cli.arguments import add_config_arguments, image_size, load_command, share
from token_adapter.cli.console import logging_to
from token_adapter.d2.data.datasets import load_records
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.export.files import check_exportable, export_network, export_ready
from token_adapter.d2.modeling.build import load_model, load_model_or_backbone
from token_adapter.d2.modeling.verdict import describe_verdict
from token_adapter.errors import InputError
from token_adapter.io.photos import PACKAGED_PHOTOS, read_photo, readable_photos
from token_adapter.io.writing import output_file
from token_adapter.ops.sizes import share_of

CHECKED = 4  # photos


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(
        parser, photos=True, photos_help="to check the file on (default: the test set's)"
    )
    parser.add_argument(
        "--scope",
        choices=["backbone", "model", "ready"],
        default="model",
        help="ready takes any photo and returns its predictions; "
        "model (the default) ends at the raw outputs",
    )
    parser.add_argument(
        "--size", type=image_size, help="N or HxW, but not for ready; default: the test size"
    )
    parser.add_argument(
        "--threshold", type=share, help="for ready: the file's default lowest score"
    )
    parser.add_argument("--output", type=Path, default=Path("output/model.onnx"), metavar="ONNX")


def run(args: argparse.Namespace) -> None:
    cfg, named, _, inputs = load_command(args, needs_photos=False, is_final=True)
    check_exportable(cfg)
    cfg.MODEL.update(DEVICE="cpu", COMPILE=False, CUDA_GRAPHS=False)
    is_ready = args.scope == "ready"
    if is_ready and args.size:
        raise InputError("a ready file takes photos of any size: leave --size out")
    if not is_ready and args.threshold is not None:
        raise InputError("--threshold is for --scope ready")
    if args.output.suffix != ".onnx":
        raise InputError(f"name an .onnx file, not {args.output}")
    outputs = output_file(args.output, inputs)
    with logging_to(args.output.with_suffix(".log")), outputs.writing(args.output.name) as scratch:
        photos = readable_photos(named or _test_photos(cfg), CHECKED)
        if is_ready:
            _export_ready(cfg, args, photos, scratch)
        else:
            _export_part(cfg, args, photos, scratch)
    about = {entry.key: json.loads(entry.value) for entry in onnx.load(args.output).metadata_props}
    for part in ("inputs", "outputs"):
        print(
            f"Its {part}:", *(f"  {name}: {text}" for name, text in about[part].items()), sep="\n"
        )
    print(
        f"Saved {args.output}. Its metadata has all this, and {len(about['class_names'])} classes."
    )
    if not is_ready:
        print("--scope ready writes a file that takes any photo and returns its predictions.")


def _test_photos(cfg: CfgNode) -> list[Path]:
    """On photos unlike a model's data its answers are weak, and rounding easily changes them."""
    reason = "the config has no test set"
    if cfg.DATASETS.TEST:
        try:
            records = load_records(cfg.DATASETS.TEST[0], CHECKED)
            print(f"Checking on photos of {cfg.DATASETS.TEST[0]}")
            return [Path(record["file_name"]) for record in records]
        except InputError as error:
            reason = str(error)
    print(f"Checking on the packaged photos, as {reason}")
    return [PACKAGED_PHOTOS]


def _export_ready(
    cfg: CfgNode, args: argparse.Namespace, photos: Sequence[Path], path: Path
) -> None:
    predictor = Predictor(cfg)
    print(describe_verdict(cfg, predictor.model))
    threshold = predictor.model.usual_threshold if args.threshold is None else args.threshold
    for name, agreement in export_ready(predictor, threshold, photos, path).items():
        print(f"{name}: {agreement:.1%} of the answers agree with Predictor's")


def _export_part(
    cfg: CfgNode, args: argparse.Namespace, photos: Sequence[Path], path: Path
) -> None:
    model = load_model_or_backbone(cfg) if args.scope == "backbone" else load_model(cfg)
    print(describe_verdict(cfg, model))
    side, multiple = model.usual_side(cfg), model.size_divisibility
    if cfg.INPUT.SCALE_TEST != 1:
        side = multiple * share_of(side, cfg.INPUT.SCALE_TEST / multiple)
    size = args.size or (side, side)
    if any(not length or length % multiple for length in size):
        raise InputError(f"--size must be a multiple of {multiple}, got {size}")
    print(f"Exporting at {size[0]} x {size[1]}", flush=True)
    pictures = (Image.fromarray(read_photo(photos[index])).resize(size[::-1]) for index in (0, -1))
    traced, checked = (
        model.normalise(torch.from_numpy(np.array(picture)).permute(2, 0, 1))[None].contiguous()
        for picture in pictures
    )
    network: Any = model.network() if args.scope == "model" else model.backbone
    for name, error in export_network(model, network, cfg, traced.flip(3), checked, path).items():
        print(f"{name}: relative error {error:.1e} in onnxruntime, on a second photo")
