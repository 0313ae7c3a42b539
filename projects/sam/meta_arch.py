"""SAM and SAM 2 as Detectron2 meta-architectures."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from token_adapter.d2.checkpoint.hub import load_pretrained
from token_adapter.d2.modeling.inputs import channels_first
from token_adapter.d2.modeling.result import Pending, Result, totals
from token_adapter.ops.bands import resize_matrix, row_bands, unpadding_matrix
from token_adapter.ops.transfer import pack_bits, to_device
from token_adapter.projects.boundaries import region_importance
from token_adapter.projects.hub_model import HubModel
from token_adapter.projects.sam.hiera import HieraHead, HieraTower
from token_adapter.projects.sam.inputs import Sam2Inputs, SamInputs
from token_adapter.projects.sam.network import Head, Network, Tower, by_name
from token_adapter.reduction.zoom import Zoom


@META_ARCH_REGISTRY.register()
class TokenAdapterSam(HubModel):
    """Returns `instances`: for each of the input's `prompts`, its box, its class and a mask.

    The score is the prompt's own or, if it has none, the IoU that SAM expects. An input
    without `prompts` has one, the whole image.
    """

    input_maker: type[SamInputs] = SamInputs
    pretrained_keys = ("MODEL.WEIGHTS", "MODEL.SAM.FINDER")
    zooms = False

    def load_parts(self, cfg: CfgNode) -> tuple[Any, Any]:
        sam = load_pretrained("SamModel", cfg.MODEL.WEIGHTS)
        return Tower(sam.vision_encoder), Head(sam)

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return ["prompted"]

    @classmethod
    def benchmarked(cls, cfg: CfgNode) -> tuple[str, int]:
        return "backbone", cls.usual_side(cfg)

    def set_zoom(self, zoom: bool) -> None:
        self.zooms = zoom

    def network(self) -> Network:
        return Network(self.backbone, self.sem_seg_head)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        return [by_name(self.backbone(images))["tokens"]]

    def zoom_of(self, item: dict[str, Any]) -> Zoom | None:
        return Zoom.on(_corners(_prompts(item), (1, 1))) if self.zooms else None

    def preprocess(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        """Zoom each to a square, or pad it below and to the right."""
        side = max(map(self._side, batched_inputs))
        pictures = [{"image": _picture(item, self.zoom_of(item), side)} for item in batched_inputs]
        images = super().preprocess(pictures)
        height, width = images.tensor.shape[2:]
        square = F.pad(images.tensor, (0, side - width, 0, side - height))
        return ImageList(square, images.image_sizes)

    def _encode(self, item: dict[str, Any]) -> dict[str, Tensor]:
        return by_name(self.backbone(self.preprocess([item]).tensor))

    def embedding(self, item: dict[str, Any]) -> dict[str, Tensor] | None:
        return None if self.zooms else self._encode(item)

    def launch(self, batch: list[dict[str, Any]], threshold: float | None) -> list[Pending]:
        (item,) = batch
        if threshold is not None and "candidates" in item:
            item = item | {"prompts": item["candidates"][item["candidates"].scores >= threshold]}
        width = self.output_size(item)[1]
        return [Pending(self._predict(item), partial(Result.from_tensors, width=width))]

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        return region_importance(self._decode(item, self._maps(item))[0] > 0, reach=2)

    def _side(self, item: dict[str, Any]) -> int:
        return -(-max(item["image"].shape[1:]) // self.size_divisibility) * self.size_divisibility

    def _maps(self, item: dict[str, Any]) -> list[Tensor]:
        return list((item.get("features") or self._encode(item)).values())

    def _decode(self, item: dict[str, Any], maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each prompt's logits over the square, (n, h, w), and the IoU expected, (n,)."""
        prompts, zoom = _prompts(item), self.zoom_of(item)
        if not len(prompts):
            size = [4 * lines for lines in maps[0].shape[2:]]
            return maps[0].new_empty(0, *size), maps[0].new_empty(0)
        if zoom is None:
            boxes = _corners(prompts, item["image"].shape[1:]) / self._side(item)
        else:
            boxes = zoom.boxes(_corners(prompts, (1, 1)))
        return self.sem_seg_head(maps, to_device(boxes, self.device), self.zooms)

    def _predict(self, item: dict[str, Any]) -> dict[str, Tensor]:
        """Return what `Result.from_tensors` reads. Without a prompt, the network does not run."""
        prompts, (height, width) = _prompts(item), self.output_size(item)
        tensors = {"classes": prompts.gt_classes, "boxes": _corners(prompts, (height, width))}
        tensors["scores"] = prompts.scores if prompts.has("scores") else torch.empty(0)
        tensors = {name: to_device(tensor, self.device) for name, tensor in tensors.items()}
        size = len(prompts), height, -(-width // 8)
        tensors["masks"] = bits = self.pixel_mean.new_empty(size, dtype=torch.uint8)
        if not len(prompts):
            return tensors
        logits, qualities = self._decode(item, self._maps(item))
        down, across = (self._resize_matrix(item, axis, logits.shape[axis + 1]) for axis in (0, 1))
        across = to_device(across.t(), self.device)
        for rows, source, band in row_bands(down, len(logits) * width, self.device):
            bits[:, rows] = pack_bits(band @ (logits[:, source] @ across) > 0)
        if not prompts.has("scores"):
            tensors["scores"] = qualities
        return tensors | {"total": totals([logits])}

    def _resize_matrix(self, item: dict[str, Any], axis: int, lines: int) -> Tensor:
        """Return the map from the logits' `lines` along an axis to the output's."""
        output, zoom = self.output_size(item)[axis], self.zoom_of(item)
        if zoom is not None:
            return zoom[axis].unzooming(lines, output)
        padded, unpadded = self._side(item), item["image"].shape[axis + 1]
        if self.input_maker.stretches and padded == unpadded:  # unless someone else resized it
            return resize_matrix(lines, output)
        return unpadding_matrix(lines, padded, unpadded, output)


@META_ARCH_REGISTRY.register()
class TokenAdapterSam2(TokenAdapterSam):
    input_maker = Sam2Inputs

    def load_parts(self, cfg: CfgNode) -> tuple[Any, Any]:
        sam = load_pretrained("Sam2Model", cfg.MODEL.WEIGHTS)
        return HieraTower(sam), HieraHead(sam)


def _prompts(item: dict[str, Any]) -> Instances:
    if "prompts" in item:
        return item["prompts"]
    whole = Boxes(torch.tensor([[0, 0, 1, 1]]))
    return Instances((1, 1), gt_boxes=whole, gt_classes=torch.tensor([0]))


def _picture(item: dict[str, Any], zoom: Zoom | None, side: int) -> Tensor:
    """Zoom into the photo itself where it is at hand: it has the detail that the image has lost."""
    if zoom is None:
        return item["image"]
    pixels = channels_first(item["original"]) if "original" in item else item["image"]
    return zoom.square(pixels.permute(1, 2, 0), side).permute(2, 0, 1)


def _corners(prompts: Instances, size: tuple[int, int]) -> Tensor:
    """Return the boxes (n, 4) in the pixels of the same photo at `size`."""
    down, across = (size[i] / prompts.image_size[i] for i in (0, 1))
    return prompts.gt_boxes.tensor * prompts.gt_boxes.tensor.new_tensor([across, down] * 2)
