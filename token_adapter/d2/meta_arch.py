"""What the commands need from a model, beyond Detectron2's `forward`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from token_adapter.d2.inputs import InputMaker


class Found(NamedTuple):
    """A model's result for one photo, in a form that stays small when the photo is large."""

    instances: Iterable[Instances] | None = None  # a few at a time
    panoptic: tuple[Tensor, list[dict[str, Any]]] | None = None
    labels: Tensor | None = None  # (H, W): semantic classes


class MetaArch(nn.Module, ABC):
    """Subclasses also have a `backbone` and a `sem_seg_head`."""

    pixel_mean: Tensor
    pixel_std: Tensor
    size_divisibility: int
    unused_weights: tuple[str, ...] = ()  # prefixes of keys that official checkpoints hold in vain

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.prepare = InputMaker(cfg)
        for name, values in {"mean": cfg.MODEL.PIXEL_MEAN, "std": cfg.MODEL.PIXEL_STD}.items():
            self.register_buffer(f"pixel_{name}", torch.tensor(values).view(3, 1, 1), False)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @abstractmethod
    def network(self) -> nn.Module:
        """Return the model from normalised images to raw outputs. The weights are shared."""

    @abstractmethod
    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the backbone's features (B, C, h, w) on which the feature error is measured."""

    @abstractmethod
    def find(self, item: dict[str, Any], threshold: float) -> Found:
        """Run on one input, keeping the instances that score at least `threshold`."""

    def normalise(self, image: Tensor) -> Tensor:
        return (image.to(self.device) - self.pixel_mean) / self.pixel_std

    def preprocess(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = [self.normalise(item["image"]) for item in batched_inputs]
        return ImageList.from_tensors(images, self.size_divisibility)

    @staticmethod
    def output_size(item: dict[str, Any]) -> tuple[int, int]:
        return item.get("height", item["image"].shape[1]), item.get("width", item["image"].shape[2])
