"""`token-adapter export`: the reduced backbone, or the whole network, as an ONNX file."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from token_adapter.cli.arguments import add_config_arguments, image_size, load_command_config
from token_adapter.cli.console import logging_to
from token_adapter.d2.models import load_model, load_model_or_backbone
from token_adapter.errors import InputError
from token_adapter.exporting import export_onnx
from token_adapter.modeling.meta_arch import MetaArch, architecture
from token_adapter.sample.scenes import draw_scene


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--scope",
        choices=["backbone", "model"],
        default="model",
        help="model (the default) ends at the raw outputs, before post-processing",
    )
    parser.add_argument("--size", type=image_size, help="N or HxW; default: the test size")
    parser.add_argument("--output", type=Path, default=Path("output/model.onnx"), metavar="ONNX")


def run(args: argparse.Namespace) -> None:
    cfg, _ = load_command_config(args)
    if cfg.MODEL.PRECISION != "fp32":
        raise InputError(f"MODEL.PRECISION {cfg.MODEL.PRECISION} cannot be exported: use fp32")
    if cfg.TEST.AUG.ENABLED:
        raise InputError("TEST.AUG cannot be exported: it runs the network at several sizes")
    cfg.MODEL.DEVICE, cfg.MODEL.COMPILE = "cpu", False
    side = architecture(cfg).usual_side(cfg)
    size = args.size or (side, side)
    with logging_to(args.output.with_suffix(".log")):
        model = load_model(cfg) if args.scope == "model" else load_model_or_backbone(cfg)
        if any(not side or side % model.size_divisibility for side in size):
            raise InputError(f"--size must be a multiple of {model.size_divisibility}, got {size}")
        network: Any = model.network() if args.scope == "model" else model.backbone
        print(f"Exporting at {size[0]} x {size[1]}", flush=True)
        errors = export_onnx(network, _scene(model, 0, size), _scene(model, 1, size), args.output)
    for name, error in errors.items():
        print(f"{name}: relative error {error:.1e} in onnxruntime, on a second image")
    print(f"Saved {args.output}. Its input `images` is normalised by PIXEL_MEAN and PIXEL_STD.")


def _scene(model: MetaArch, seed: int, size: tuple[int, int]) -> Tensor:
    picture = Image.fromarray(draw_scene(np.random.RandomState(seed)).image).resize(size[::-1])
    return model.normalise(torch.from_numpy(np.array(picture)).permute(2, 0, 1))[None].contiguous()
