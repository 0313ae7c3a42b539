"""Finding the stacks of blocks in a model, wherever they sit, and the host that knows them."""

from __future__ import annotations

import re
from typing import NamedTuple

from torch import nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts import checkout, own, sam2, timm, torchvision, transformers, vitdet
from token_adapter.hosts.host import Host

HOSTS: tuple[Host, ...] = (
    own.Swin(),
    own.Vit(),
    timm.Swin(),
    timm.Vit(),
    torchvision.Swin(),
    transformers.Swin(),
    transformers.Vit(),
    transformers.Dinov2(),
    transformers.Dinov3(),
    transformers.VisionTower(),
    vitdet.Sam(),
    vitdet.VitDet(),
    vitdet.Detectron2VitDet(),
    sam2.Hiera(),
    checkout.Swin(),
)


def host_of(module: nn.Module) -> Host | None:
    return next((host for host in HOSTS if host.recognises(module)), None)


class Backbone(NamedTuple):
    host: Host
    stages: list[list[nn.Module]]  # a plain ViT has one
    patch_embedding: nn.Conv2d | None  # the last convolution before the blocks
    between: list[nn.Module]  # blocks that lead from one stage to the next, and join no span

    def stack(self, stage: int) -> list[nn.Module]:
        """Return the blocks that a span of `stage` counts in."""
        if self.host.layout.place(stage) >= len(self.stages):
            raise InputError(f"STAGE is {stage}, but the backbone has {len(self.stages)} stages")
        return self.stages[self.host.layout.place(stage)]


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
    families = {re.sub(r"\b\d+\b|(?<=layers_)\d+", "", path) for path in paths}
    if len({*hosts}) > 1 or len(families) > 1 or len(stages) > host.layout.most_stages:
        raise UnsupportedModelError(
            f"{name} holds more than one backbone ({paths[0]} and {paths[-1]}): pass one of them"
        )
    divided = [stage for blocks in stages for stage in host.stages(blocks)]
    inside = {block for stage in divided for block in stage}
    between = [block for blocks in stages for block in blocks if block not in inside]
    return Backbone(host, divided, convolution, between)
