"""`token-adapter export`: a ready model, the bare network or its backbone, as an ONNX file."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor

from token_adapter.cli.arguments import add_config_arguments, image_size, load_command, share
from token_adapter.cli.console import logging_to
from token_adapter.d2.export.onnx_file import export_onnx
from token_adapter.d2.export.ready import export_ready, exported_task, usual_canvas
from token_adapter.d2.meta_arch import MetaArch
from token_adapter.d2.models import load_model, load_model_or_backbone
from token_adapter.errors import InputError
from token_adapter.io.writing import output_file
from token_adapter.sample.scenes import draw_scene


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--scope",
        choices=["backbone", "model", "ready"],
        default="model",
        help="ready takes any photo and returns its predictions; "
        "model (the default) ends at the raw outputs",
    )
    parser.add_argument("--size", type=image_size, help="N or HxW; default: the test size")
    parser.add_argument(
        "--threshold", type=share, help="for --scope ready: lowest score, as in predict"
    )
    parser.add_argument("--output", type=Path, default=Path("output/model.onnx"), metavar="ONNX")


def run(args: argparse.Namespace) -> None:
    cfg, _, _, inputs = load_command(args)
    if cfg.MODEL.PRECISION != "fp32":
        raise InputError(f"MODEL.PRECISION {cfg.MODEL.PRECISION} cannot be exported: use fp32")
    if cfg.TEST.AUG.ENABLED:
        raise InputError("TEST.AUG cannot be exported: it runs the network at several sizes")
    cfg.MODEL.DEVICE, cfg.MODEL.COMPILE = "cpu", False
    is_ready, threshold = args.scope == "ready", args.threshold
    if is_ready:
        exported_task(cfg)
    elif threshold is not None:
        raise InputError("--threshold is for --scope ready")
    output_file(args.output, inputs)
    with logging_to(args.output.with_suffix(".log")):
        model = load_model_or_backbone(cfg) if args.scope == "backbone" else load_model(cfg)
        size = args.size or (usual_canvas(cfg, model) if is_ready else _usual_size(cfg, model))
        if any(not side or side % model.size_divisibility for side in size):
            raise InputError(f"--size must be a multiple of {model.size_divisibility}, got {size}")
        print(f"Exporting at {size[0]} x {size[1]}", flush=True)
        scenes = _scene(model, 0, size), _scene(model, 1, size)
        if is_ready:
            threshold = model.usual_threshold if threshold is None else threshold
            errors = export_ready(cfg, model, *scenes, threshold, args.output)
        else:
            network: Any = model.network() if args.scope == "model" else model.backbone
            errors = export_onnx(network, *scenes, args.output)
    for name, error in errors.items():
        print(f"{name}: relative error {error:.1e} in onnxruntime, on a second image")
    if is_ready:
        print(f"Saved {args.output}. Its input `image` is uint8 RGB, (H, W, 3), of any size.")
    else:
        print(f"Saved {args.output}. Its input `images` is normalised by PIXEL_MEAN and PIXEL_STD.")
        print("--scope ready writes a file that takes any photo and returns its predictions.")


def _usual_size(cfg: CfgNode, model: MetaArch) -> tuple[int, int]:
    side, multiple = model.usual_side(cfg), model.size_divisibility
    if cfg.INPUT.SCALE_TEST != 1:
        side = multiple * max(1, round(side * cfg.INPUT.SCALE_TEST / multiple))
    return side, side


def _scene(model: MetaArch, seed: int, size: tuple[int, int]) -> Tensor:
    picture = Image.fromarray(draw_scene(np.random.RandomState(seed)).image).resize(size[::-1])
    return model.normalise(torch.from_numpy(np.array(picture)).permute(2, 0, 1))[None].contiguous()
