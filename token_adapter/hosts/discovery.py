"""Finding the stacks of blocks in a model, wherever they sit."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from token_adapter.errors import UnsupportedModelError
from token_adapter.hosts.libraries import host_of
from token_adapter.hosts.libraries.host import Host


class Backbone(NamedTuple):
    host: Host
    stages: list[list[nn.Module]]  # a plain ViT has one
    patch_embedding: nn.Conv2d | None  # the last convolution before the blocks


def find_backbone(model: nn.Module) -> Backbone:
    """Return the model's one Swin or ViT. If it has a `backbone`, only that is searched."""
    inner = getattr(model, "backbone", None)
    root = inner if isinstance(inner, nn.Module) else model
    name = type(root).__name__
    stages: list[list[nn.Module]] = []
    hosts, paths, convolution = [], [], None
    for path, module in root.named_modules():
        if isinstance(module, nn.Conv2d) and not stages:
            convolution = module
        blocks = [child for child in module.children() if host_of(child)]
        if blocks:
            hosts += [host_of(block) for block in blocks]
            stages.append(blocks)
            paths.append(path)
    if not stages:
        raise UnsupportedModelError(
            f"{name} cannot be reduced: it has no Swin or ViT blocks of a supported kind"
        )
    host = hosts[0]
    assert host is not None
    # One Swin's stages differ in nothing but their number.
    families = {tuple(part for part in path.split(".") if not part.isdigit()) for path in paths}
    if len({*hosts}) > 1 or len(families) > 1 or len(stages) > (4 if host.is_swin else 1):
        raise UnsupportedModelError(
            f"{name} holds more than one backbone ({paths[0]} and {paths[-1]}): pass one of them"
        )
    return Backbone(host, stages, convolution)
