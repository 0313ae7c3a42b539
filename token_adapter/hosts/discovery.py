"""Finding a model's backbone and deformable parts, wherever they sit, and their hosts."""

from __future__ import annotations

import re
from itertools import product
from typing import NamedTuple

from torch import nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts import (
    checkout,
    deformable,
    own,
    sam2,
    timm,
    torchvision,
    transformers,
    vitdet,
)
from token_adapter.hosts.deformable import EncoderHost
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
ENCODER_HOSTS: tuple[EncoderHost, ...] = (
    deformable.Own(),
    deformable.Mask2Former(),
    deformable.OneFormer(),
    deformable.DeformableDetr(),
    deformable.GroundingDino(),
    deformable.MmGroundingDino(),
    deformable.Checkout(),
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
        if self.host.layout.stack_index(stage) >= len(self.stages):
            raise InputError(f"STAGE is {stage}, but the backbone has {len(self.stages)} stages")
        return self.stages[self.host.layout.stack_index(stage)]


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
        reason = "it has no Swin or ViT blocks of a supported kind"
        if attention := unknown_attention(model):
            reason += f", and its {attention} is not a deformable attention that we can run"
        raise UnsupportedModelError(f"{name} cannot be reduced: {reason}")
    host = hosts[0]
    assert host is not None
    if len({*hosts}) > 1 or not _are_siblings(paths) or len(stages) > host.layout.most_stages:
        raise UnsupportedModelError(
            f"{name} holds more than one backbone ({paths[0]} and {paths[-1]}): pass one of them"
        )
    divided = [stage for blocks in stages for stage in host.stages(blocks)]
    inside = {block for stage in divided for block in stage}
    between = [block for blocks in stages for block in blocks if block not in inside]
    return Backbone(host, divided, convolution, between)


def backbone_of(model: nn.Module) -> Backbone | None:
    """Like `find_backbone`, but a model with deformable parts may have any other backbone."""
    try:
        return find_backbone(model)
    except UnsupportedModelError:
        if encoder_layers(model) or foreign_attentions(model):
            return None
        raise


class Encoder(NamedTuple):
    host: EncoderHost
    layers: list[nn.Module]


def find_encoders(model: nn.Module) -> list[Encoder]:
    """Return the model's deformable encoders, ours or another library's."""
    encoders: dict[tuple[EncoderHost, str], Encoder] = {}
    for path, module in model.named_modules():
        for host in ENCODER_HOSTS:
            if host.is_layer(module):
                stack = re.sub(r"\d+(?=\D*$)", "", path)  # without the layer's number
                encoders.setdefault((host, stack), Encoder(host, [])).layers.append(module)
    return list(encoders.values())


def encoder_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for encoder in find_encoders(model) for layer in encoder.layers]


def foreign_attentions(model: nn.Module) -> dict[nn.Module, EncoderHost]:
    """Return the deformable attentions of another library, with their hosts."""
    pairs = product(model.modules(), ENCODER_HOSTS)
    return {module: host for module, host in pairs if host.is_attention(module)}


def unknown_attention(model: nn.Module) -> str | None:
    """Name a class of deformable attention that no host knows, such as RT-DETR's."""
    known = foreign_attentions(model)
    for module in model.modules():
        is_ours = type(module).__module__.startswith("token_adapter.")
        if hasattr(module, "sampling_offsets") and module not in known and not is_ours:
            return type(module).__name__
    return None


def has_foreign_parts(model: nn.Module) -> bool:
    """Whether any of it is another library's, and can run on our operations."""
    backbone = backbone_of(model)
    is_foreign = backbone is not None and backbone.host.library != "token_adapter"
    return is_foreign or bool(foreign_attentions(model))


def _are_siblings(paths: list[str]) -> bool:
    """One Swin's stages differ in nothing but their number."""
    return len({re.sub(r"\b\d+\b|(?<=layers_)\d+", "", path) for path in paths}) == 1
