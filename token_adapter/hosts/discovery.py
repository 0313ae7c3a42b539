"""Finding a model's backbone and deformable parts, wherever they sit, and their hosts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import product, takewhile
from typing import NamedTuple, TypeVar

from torch import nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.backbones import BLOCK_HOSTS, BlockHost
from token_adapter.hosts.deformable import ENCODER_HOSTS, EncoderHost
from token_adapter.hosts.host import Host

AnyHost = TypeVar("AnyHost", bound=Host)
MOST_STAGES = 4


class Backbone(NamedTuple):
    host: BlockHost
    stages: list[list[nn.Module]]  # a plain ViT has one
    patch_embedding: nn.Conv2d | None  # the last convolution before the blocks
    between: list[nn.Module]  # blocks that lead from one stage to the next, and join no span

    def stack_index(self, stage: int) -> int:
        return stage - 1 if self.host.is_staged else 0

    def stack(self, stage: int) -> list[nn.Module]:
        """Return the blocks that a span of `stage` counts in."""
        if self.stack_index(stage) >= len(self.stages):
            raise InputError(f"STAGE is {stage}, but the backbone has {len(self.stages)} stages")
        return self.stages[self.stack_index(stage)]


class Encoder(NamedTuple):
    host: EncoderHost
    layers: list[nn.Module]


def _stacks(
    model: nn.Module, hosts: Iterable[AnyHost]
) -> dict[tuple[AnyHost, str], list[nn.Module]]:
    """Group the layers that `hosts` know by their host, and by their path without their number."""
    stacks: dict[tuple[AnyHost, str], list[nn.Module]] = {}
    for (path, module), host in product(model.named_modules(), hosts):
        if host.recognises(module):
            stacks.setdefault((host, re.sub(r"\.?\d+(?=\D*$)", "", path)), []).append(module)
    return stacks


def find_backbone(model: nn.Module) -> Backbone:
    """Return the model's one Swin or ViT. If it has a `backbone`, only that is searched."""
    inner = getattr(model, "backbone", None)
    root = inner if isinstance(inner, nn.Module) else model
    name, stacks = type(root).__name__, _stacks(root, BLOCK_HOSTS)
    if not stacks:
        reason = "it has no Swin or ViT blocks of a supported kind"
        if attention := unknown_attention(model):
            reason += f", and its {attention} is not a deformable attention that we can run"
        raise UnsupportedModelError(f"{name} cannot be reduced: {reason}")
    hosts, paths = zip(*stacks, strict=True)
    # The paths of one Swin's stages differ in nothing but their number.
    kinds = {(host, re.sub(r"\b\d+\b|(?<=layers_)\d+", "", path)) for host, path in stacks}
    if len(kinds) > 1 or len(stacks) > (MOST_STAGES if hosts[0].is_staged else 1):
        raise UnsupportedModelError(
            f"{name} holds more than one backbone ({paths[0]} and {paths[-1]}): pass one of them"
        )
    blocks = [block for stack in stacks.values() for block in stack]
    stages = [stage for stack in stacks.values() for stage in hosts[0].stages(stack)]
    between = [block for block in blocks if not any(block in stage for stage in stages)]
    stem = takewhile(lambda module: module is not blocks[0], root.modules())
    convolutions = [module for module in stem if isinstance(module, nn.Conv2d)]
    return Backbone(hosts[0], stages, convolutions[-1] if convolutions else None, between)


def backbone_of(model: nn.Module) -> Backbone | None:
    """Like `find_backbone`, but a model with deformable parts may have any other backbone."""
    try:
        return find_backbone(model)
    except UnsupportedModelError:
        if encoder_layers(model) or foreign_attentions(model):
            return None
        raise


def find_encoders(model: nn.Module) -> list[Encoder]:
    """Return the model's deformable encoders, ours or another library's."""
    return [Encoder(host, layers) for (host, _), layers in _stacks(model, ENCODER_HOSTS).items()]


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
