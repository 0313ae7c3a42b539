"""Something to time a model on, whatever its `forward` takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from token_adapter.errors import InputError
from token_adapter.hosts.discovery import Backbone

USUAL_SIDE = 448


def call(model: Any, given: Any) -> Any:
    """`given` is a tensor, a tuple of arguments, a dict of them, or a meta-architecture's input."""
    if hasattr(model, "prepare"):
        return model([given])
    if isinstance(given, Mapping):
        return model(**given)
    return model(*given) if isinstance(given, tuple) else model(given)


def noise_pass(model: Any, backbone: Backbone) -> tuple[Callable[[], object], str]:
    """Return a pass over noise at the model's own size, and say what it covers."""
    random = torch.Generator().manual_seed(0)
    if hasattr(model, "prepare"):
        photo = torch.randint(256, (3, 480, 640), generator=random, dtype=torch.uint8)
        image = model.prepare.resized(photo.permute(1, 2, 0).numpy())
        return partial(call, model, {"image": image}), "the whole model on a 640 x 480 photo"
    holders = [m for m in model.modules() if _holds(m, backbone) and _takes_an_image(m)]
    if not holders:
        raise InputError(f"pass photos: {type(model).__name__} takes more than an image")
    height, width = _side(model, backbone)
    stem = backbone.patch_embedding
    images = torch.randn(1, stem.in_channels if stem else 3, height, width, generator=random)
    images = images.to(next(holders[0].parameters()))
    return partial(holders[0], images), f"{type(holders[0]).__name__} at {height} x {width}"


def _holds(module: nn.Module, backbone: Backbone) -> bool:
    inside = set(module.modules())
    return backbone.patch_embedding in inside and backbone.stages[-1][-1] in inside


def _takes_an_image(module: nn.Module) -> bool:
    first, *others = [*inspect.signature(module.forward).parameters.values(), None]
    needed = [p for p in others if p and p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return (
        first is not None
        and first.name in ("x", "input", "images", "pixel_values")
        and (first.kind is first.POSITIONAL_OR_KEYWORD and not needed)
    )


def _side(model: nn.Module, backbone: Backbone) -> tuple[int, int]:
    """Read timm's `img_size` or transformers' `image_size`, as near the stem as there is one."""
    holders = [m for m in model.modules() if backbone.patch_embedding in set(m.modules())]
    for module in reversed(holders):
        for owner, name in ((module, "img_size"), (getattr(module, "config", None), "image_size")):
            if size := getattr(owner, name, None):
                return (size, size) if isinstance(size, int) else (size[0], size[1])
    return USUAL_SIDE, USUAL_SIDE
