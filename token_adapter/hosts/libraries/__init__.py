"""One small host per kind of block. None of them imports the library that it serves."""

from __future__ import annotations

from torch import nn

from token_adapter.hosts.host import Host
from token_adapter.hosts.libraries import checkout, own, timm, torchvision, transformers, vitdet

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
    checkout.Swin(),
)


def host_of(module: nn.Module) -> Host | None:
    return next((host for host in HOSTS if host.recognises(module)), None)
