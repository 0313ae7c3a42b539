"""The ResNet backbone, with Detectron2's parameter names. It cannot be reduced."""

from __future__ import annotations

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.linear import convolve_maps

BLOCKS_PER_STAGE = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class FrozenNorm(nn.Module):
    """Batch norm whose statistics and affine terms never train."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            self.register_buffer(name, torch.full((channels,), float(value)))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class NormedConv(nn.Conv2d):
    def __init__(self, source: int, target: int, kernel: int, stride: int, frozen: bool) -> None:
        super().__init__(source, target, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = FrozenNorm(target) if frozen else nn.BatchNorm2d(target)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(convolve_maps(x, self).float())


class Bottleneck(nn.Module):
    def __init__(
        self, source: int, target: int, stride: int, stride_in_1x1: bool, frozen: bool
    ) -> None:
        super().__init__()
        first, second = (stride, 1) if stride_in_1x1 else (1, stride)
        self.shortcut = (
            nn.Identity() if source == target else NormedConv(source, target, 1, stride, frozen)
        )
        self.conv1 = NormedConv(source, target // 4, 1, first, frozen)
        self.conv2 = NormedConv(target // 4, target // 4, 3, second, frozen)
        self.conv3 = NormedConv(target // 4, target, 1, 1, frozen)

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv3(self.conv2(self.conv1(x).relu_()).relu_()) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(
        self, depth: int = 50, stride_in_1x1: bool = False, frozen_norm: bool = True
    ) -> None:
        super().__init__()
        self.channels = {f"res{i + 2}": 256 * 2**i for i in range(4)}
        self.strides = {name: 4 * 2**i for i, name in enumerate(self.channels)}
        conv1 = NormedConv(3, 64, 7, 2, frozen_norm)
        self.stem = nn.Sequential(
            OrderedDict(conv1=conv1, relu=nn.ReLU(inplace=True), pool=nn.MaxPool2d(3, 2, 1))
        )
        source = 64
        for (name, target), count in zip(
            self.channels.items(), BLOCKS_PER_STAGE[depth], strict=True
        ):
            stage = nn.Sequential()
            for index in range(count):
                stride = 2 if index == 0 and name != "res2" else 1
                stage.append(Bottleneck(source, target, stride, stride_in_1x1, frozen_norm))
                source = target
            self.add_module(name, stage)

    def parts(self) -> list[list[nn.Module]]:
        """Return the stem and each stage, for freezing."""
        return [[part] for part in self.children()]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalised (B, 3, H, W) to `res2` ... `res5`, each (B, C, h, w), channels last."""
        x = self.stem(images.contiguous(memory_format=torch.channels_last))
        features = {}
        for name in self.channels:
            x = features[name] = getattr(self, name)(x)
        return features
