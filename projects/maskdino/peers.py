"""Our Swin-L and deformable attention, set up beside the implementations that users have now."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from token_adapter.compiling import replay
from token_adapter.errors import InputError
from token_adapter.measure.copies import twin
from token_adapter.ops import deformable
from token_adapter.ops.levels import point_levels, stack_levels
from token_adapter.ops.linear import set_precision
from token_adapter.patching import apply
from token_adapter.projects.maskdino.swin import Swin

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


def swin_passes(size: int, dtype: torch.dtype, device: torch.device, compiled: bool) -> Passes:
    """Return one pass of each variant, with random weights. timm under autocast comes first."""
    import timm

    check_size(size)
    images = torch.randn(1, 3, size, size, device=device)
    theirs = timm.models.SwinTransformer(size, **SWIN_LARGE).to(device).eval().forward_features
    ours = Swin(**SWIN_LARGE).to(device).eval()
    set_precision(ours, dtype)

    def under_autocast(function: Callable[[Tensor], object]) -> object:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return function(images)

    passes: Passes = {
        "timm, autocast": partial(under_autocast, theirs),
        "timm, eager fp32": partial(theirs, images),
    }
    if compiled:
        passes["timm, autocast, compiled"] = partial(under_autocast, torch.compile(theirs))
    variants = {"unreduced": ours}
    for method in ("paper", "lines", "adaptive"):
        variants[f"{method}, all of stage 3"] = apply(
            twin(ours), method, l_m=SWIN_LARGE["depths"][2]
        )
    for name, model in variants.items():
        passes[f"ours, {name}"] = partial(model, images)
        if device.type == "cuda":
            replayed = twin(model)
            replay(replayed)
            passes[f"ours, {name}, CUDA graph"] = partial(replayed, images)
    if compiled:
        passes["ours, unreduced, compiled"] = partial(torch.compile(ours, fullgraph=True), images)
    return passes


def deformable_passes(queries: int | None, dtype: torch.dtype, device: torch.device) -> Passes:
    """Return one layer's sampling by each implementation. `None` is one query per token."""
    levels = stack_levels(ENCODER_LEVELS)
    centres = torch.cat([level.centres(device) for level in levels])
    values = torch.randn(1, len(centres), 8, 32, device=device).to(dtype)
    if queries:
        centres = torch.rand(queries, 2, device=device)
    heights, widths, _ = point_levels(levels, 8, 4, device)
    x, y = (
        centres[None, :, axis, None, None] * size for axis, size in enumerate((widths, heights))
    )
    x, y = x + 2 * torch.randn_like(x), y + 2 * torch.randn_like(y)
    weights = torch.randn_like(x).softmax(dim=3)
    passes: Passes = {
        "grid_sample": partial(deformable.sample_grids, values, levels, x, y, weights),
        "ours": partial(deformable.sample_with_kernel, values, levels, x, y, weights),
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
