"""What `gpu-check` times: our Swin-L MaskDINO and its parts, beside what users have now."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from token_adapter.errors import InputError
from token_adapter.ops import deformable
from token_adapter.ops.backend import plain_ops
from token_adapter.ops.graphs import replay, use_graphs
from token_adapter.ops.levels import point_levels, stack_levels
from token_adapter.ops.precision import PRECISIONS
from token_adapter.patch.apply import apply, apply_setting
from token_adapter.patch.calibrate import random_calibration
from token_adapter.patch.copies import twin
from token_adapter.projects.maskdino.decoder import Decoder
from token_adapter.projects.maskdino.network import Head, Network
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting

Passes = dict[str, Callable[[], object]]

SWIN_LARGE: dict[str, Any] = {
    "embed_dim": 192,
    "depths": (2, 2, 18, 2),
    "num_heads": (6, 12, 24, 48),
    "window_size": 12,
}
ENCODER_LEVELS = ((200, 304), (100, 152), (50, 76), (25, 38), (13, 19))  # of an 800 x 1216 input
ORIGINAL_OP = "MultiScaleDeformableAttention"


def check_size(size: int) -> None:
    if size % (32 * SWIN_LARGE["window_size"]):
        raise InputError(f"--size must be a multiple of {32 * SWIN_LARGE['window_size']}")


def swin_passes(size: int, precision: str, device: torch.device, compiled: bool) -> Passes:
    """Return one pass of each variant, with random weights. timm under autocast comes first."""
    import timm

    check_size(size)
    dtype = PRECISIONS[precision]
    images = torch.randn(1, 3, size, size, device=device)
    timm_forward = (
        timm.models.SwinTransformer(size, **SWIN_LARGE).to(device).eval().forward_features
    )
    swin = apply(Swin(**SWIN_LARGE).to(device).eval(), precision=precision)

    def under_autocast(function: Callable[[Tensor], object]) -> object:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return function(images)

    passes: Passes = {
        "timm, autocast": partial(under_autocast, timm_forward),
        "timm, eager fp32": partial(timm_forward, images),
    }
    if compiled:
        passes["timm, autocast, compiled"] = partial(under_autocast, torch.compile(timm_forward))
    variants = {"unreduced": swin}
    for method in ("paper", "lines", "adaptive"):
        variants[f"{method}, all of stage 3"] = apply(
            twin(swin), method, l_m=SWIN_LARGE["depths"][2]
        )
    for name, model in variants.items():
        passes[f"ours, {name}"] = partial(model, images)
        if device.type == "cuda":
            replayed = twin(model)
            replay(replayed)
            passes[f"ours, {name}, CUDA graph"] = partial(replayed, images)
    if compiled:
        passes["ours, unreduced, compiled"] = partial(torch.compile(swin, fullgraph=True), images)
    return passes


def deformable_passes(queries: int | None, dtype: torch.dtype, device: torch.device) -> Passes:
    """Return one layer's sampling by each implementation. `None` is one query per token."""
    levels = stack_levels(ENCODER_LEVELS)
    centres = torch.cat([level.centres(device) for level in levels])
    values = torch.randn(1, len(centres), 8, 32, device=device).to(dtype)
    if queries:
        centres = torch.rand(queries, 2, device=device)
    heights, widths, _ = point_levels(levels, 8, 4, device)
    offsets = torch.randn(1, len(centres), 3, *widths.shape, device=device).to(dtype) * 2
    across, down, logits = offsets.float().unbind(dim=2)
    x = across + centres[:, 0, None, None] * widths
    y = down + centres[:, 1, None, None] * heights
    weights, kernel = logits.softmax(dim=3), deformable.KernelSampler(values, levels)
    passes: Passes = {
        "grid_sample": partial(deformable.sample_grids, values, levels, x, y, weights),
        "ours": partial(kernel.from_offsets, offsets.flatten(2), centres[None]),
    }
    if find_spec(ORIGINAL_OP):
        table = torch.tensor(levels, device=device)
        where = torch.stack([x / widths, y / heights], dim=4).unflatten(3, (len(levels), 4))
        passes["the original op, which has only fp32"] = partial(
            import_module(ORIGINAL_OP).ms_deform_attn_forward,
            values.float(),
            table[:, :2].contiguous(),
            table[:, 2].contiguous(),
            where,
            weights.unflatten(3, (len(levels), 4)),
            128,
        )
    return passes


class Build(NamedTuple):
    """A setting, and how its network is run."""

    setting: Setting
    plain: bool = False
    replayed: bool = False
    compiled: bool = False

    def one_pass(self, network: Network, images: Tensor) -> Callable[[], object]:
        network, calibration = twin(network, castable=True), None
        if self.setting.needs_calibration:
            calibration = random_calibration(network, partial(network, images), [3])
        apply_setting(network, self.setting, calibration)
        use_graphs(network, self.compiled, self.replayed)

        def run() -> object:
            return network(images)

        return plain_ops()(run) if self.plain else run


def _half(*spans: Span) -> Setting:
    return Setting(spans, precision="fp16")


# A name that starts with `swin_large` is a packaged config's.
BUILDS = {
    "plain PyTorch ops, fp32": Build(Setting(), plain=True),
    "swin_large": Build(Setting()),
    "fp32, CUDA graphs": Build(Setting(), replayed=True),
    "fp16, no graphs": Build(_half()),
    "swin_large_gpu": Build(_half(), replayed=True),
    "the same, compiled": Build(_half(), replayed=True, compiled=True),
    "the same, paper in all of stage 3": Build(_half(Span(l_m=18)), replayed=True),
    "the same, focus in blocks 9 to 17": Build(_half(Span("focus", 3, 9, 9)), replayed=True),
    "swin_large_gentle": Build(Setting((Span("adaptive", 3, 15, 3),), 0.3)),
    "swin_large_fast": Build(Setting((Span("adaptive", 3, 9, 9),), 0.5, "bf16")),
}


def random_network(device: torch.device) -> Network:
    """Return the COCO instance model, with random weights."""
    with torch.device(device):
        backbone = Swin(**SWIN_LARGE)
        network = Network(backbone, Head(PixelDecoder(backbone.channels), Decoder()))
    return network.to(device).eval()
