"""`token-adapter visualize`: what is merged or zoomed, and what that does to the result."""

from __future__ import annotations

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image

from token_adapter.cli.arguments import add_config_arguments, load_command, share
from token_adapter.d2 import attach
from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.engine.loop import InferenceLoop, predictions
from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.modeling.build import load_model_or_backbone
from token_adapter.d2.modeling.hook import without_reduction
from token_adapter.d2.study.grids import changed, last_blocks, stack_depth
from token_adapter.errors import InputError
from token_adapter.io.overlay import Overlay
from token_adapter.io.photos import as_pixels
from token_adapter.io.sheets import check_picture_name, contact_sheet, token_panels
from token_adapter.io.writing import output_file
from token_adapter.patch.forwards import token_map
from token_adapter.reduction.zoom import Zoom

PAPER_RATIOS = [(0.3, 0.3), (0.5, 0.5), (0, 0.6), (0.6, 0)]
PANEL_SIDE, ZOOM_STEP = 560, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, default="backbones/swin_base", photos=True)
    parser.add_argument("--output", type=Path, default=Path("output/tokens.png"), metavar="PICTURE")
    parser.add_argument(
        "--ratio", type=_ratios, action="append", help="R or R_H,R_W; repeat it for more rows"
    )
    parser.add_argument("--threshold", type=share, default=0.3, help="lowest score of an instance")


def run(args: argparse.Namespace) -> None:
    cfg, sources, _, inputs = load_command(args)
    if len(sources) != 1:
        raise InputError(f"name one photo, not {len(sources)}")
    check_picture_name(args.output)
    cfg.MODEL.COMPILE = cfg.MODEL.CUDA_GRAPHS = False  # a graph cannot be watched
    with output_file(args.output, inputs).writing(args.output.name) as scratch:
        _draw(cfg, sources[0], args).save(scratch, quality=90)
    print(f"Saved {args.output}")


def _draw(cfg: CfgNode, path: Path, args: argparse.Namespace) -> Image.Image:
    photo = as_pixels(path)
    model = load_model_or_backbone(cfg)
    only_zooms = cfg.INPUT.ZOOM and not cfg.MODEL.TOKEN_ADAPTER.L_M
    ratios = args.ratio or ([] if only_zooms else PAPER_RATIOS)
    if ratios and not cfg.MODEL.TOKEN_ADAPTER.L_M:
        depth = stack_depth(cfg, model)
        count = math.ceil(depth / 2)
        cfg = last_blocks(cfg, depth, count)
        print(f"The config has no span, so this shows the last {count} of {depth} blocks.")
    settings = [changed(cfg, R_H=rows, R_W=columns) for rows, columns in ratios]
    item = model.prepare(photo)
    if (candidates := item.get("candidates")) is not None:  # a zoom follows those that are drawn
        item["prompts"] = candidates[candidates.scores >= args.threshold]
    images = model.preprocess([item]).tensor
    covered = item["image"].shape[1] / images.shape[2], item["image"].shape[2] / images.shape[3]

    def prediction(title: str, variant: CfgNode) -> dict[str, Image.Image]:
        if not cfg.MODEL.WEIGHTS:
            return {}
        launch = predictions(args.threshold)
        (result,) = InferenceLoop(1).results(attach(model, variant), [item], launch)
        return {title: draw(result, photo, model.classes.categories, PANEL_SIDE)}

    shown, rows, zoom = Overlay(photo, PANEL_SIDE).draw(), [], model.zoom_of(item)
    unreduced = prediction("zoomed" if zoom else "unreduced", without_reduction(cfg))
    if zoom:
        panels = _zoom_panels(shown, zoom, int(images.shape[2]))
        plain = with_overrides(without_reduction(cfg), {"INPUT.ZOOM": False})
        rows.append(panels | unreduced | prediction("as small, and not zoomed", plain))
        shown, covered = list(panels.values())[-1], (1.0, 1.0)
    for setting in settings:
        keys = setting.MODEL.TOKEN_ADAPTER
        tokens = token_map(attach(model, setting), partial(model.feature_maps, images))
        title = f"{keys.METHOD.lower()}, r = {keys.R_H:g} x {keys.R_W:g}"
        panels = token_panels(shown, tokens, covered)
        rows.append({title: shown} | panels | prediction("reduced", setting) | unreduced)
    return contact_sheet(rows)


def _zoom_panels(photo: Image.Image, zoom: Zoom, side: int) -> dict[str, Image.Image]:
    """Draw some of the input's rows and columns on the photo, and then the input itself."""
    pixels, lines = np.array(photo), torch.arange(ZOOM_STEP, side, ZOOM_STEP).double() / side
    square = zoom.square(torch.from_numpy(pixels), PANEL_SIDE).round().byte().numpy()
    for axis, view in zip(zoom, (pixels, pixels.swapaxes(0, 1)), strict=True):
        view[(axis.to_photo(lines) * len(view)).long().numpy()] = 255
    return {
        f"every {ZOOM_STEP}th row and column of the input": Image.fromarray(pixels),
        f"the input, {side} x {side}": Image.fromarray(square),
    }


def _ratios(text: str) -> tuple[float, float]:
    rows, _, columns = text.partition(",")
    return share(rows), share(columns or rows)
