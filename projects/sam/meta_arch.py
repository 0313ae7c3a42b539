"""SAM as a Detectron2 meta-architecture."""

from __future__ import annotations

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from token_adapter.d2.checkpoints.hub import load_pretrained
from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.meta_arch import Found, MetaArch
from token_adapter.ops.bands import resize_matrix, row_bands
from token_adapter.projects.boundaries import region_importance
from token_adapter.projects.owl.postprocess import USUAL_THRESHOLD
from token_adapter.projects.sam.inputs import SamInputs
from token_adapter.projects.sam.network import Head, Network, Tower

MASK_PIXELS_AT_ONCE = 2**28


@META_ARCH_REGISTRY.register()
class TokenAdapterSam(MetaArch):
    """Returns `instances`: for each of the input's `prompts`, its box, its class and a mask.

    The score is the prompt's own or, if it has none, the IoU that SAM expects. An input
    without `prompts` has one, the whole image.
    """

    input_maker = SamInputs
    borrows_blocks = loads_own_weights = open_vocabulary = True
    pretrained_keys = ("MODEL.WEIGHTS", "MODEL.SAM.FINDER")
    usual_threshold = USUAL_THRESHOLD

    def build(self, cfg: CfgNode) -> None:
        require_choice(cfg, "TEST.AUG.ENABLED", [False])
        require_choice(cfg, "TEST.PAD_MULTIPLE", [0])  # all inputs have one size
        sam = load_pretrained("SamModel", cfg.MODEL.WEIGHTS)
        self.backbone, self.sem_seg_head = Tower(sam.vision_encoder), Head(sam)
        require_choice(cfg, "MODEL.SAM.PATCH_SIZE", [self.backbone.patch])
        self.size_divisibility = self.backbone.patch

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return ["prompted"]

    @classmethod
    def benchmarked(cls, cfg: CfgNode) -> tuple[str, int]:
        return "backbone", cls.usual_side(cfg)

    @classmethod
    def usual_side(cls, cfg: CfgNode) -> int:
        return cfg.INPUT.MAX_SIZE_TEST

    def network(self) -> Network:
        return Network(self.backbone, self.sem_seg_head)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        return [self.backbone(images)]

    def preprocess(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        """Pad to a square, below and to the right."""
        images, side = super().preprocess(batched_inputs), max(map(self._side, batched_inputs))
        height, width = images.tensor.shape[2:]
        square = F.pad(images.tensor, (0, side - width, 0, side - height))
        return ImageList(square, images.image_sizes)

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        return [
            {"instances": self._instances(item, self._decode(item, self._prompts(item)))}
            for item in batched_inputs
        ]

    @torch.no_grad()
    def find(self, item: dict[str, Any], threshold: float) -> Found:
        prompts = item.get("candidates", self._prompts(item)).to(self.device)
        if prompts.has("scores"):
            prompts = prompts[prompts.scores >= threshold]
        if not len(prompts):
            return Found([])
        decoded, (height, width) = self._decode(item, prompts), self.output_size(item)
        step = max(1, MASK_PIXELS_AT_ONCE // (height * width))
        starts = range(0, len(decoded), step)
        return Found(self._instances(item, decoded[start : start + step]) for start in starts)

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        return region_importance(self._decode(item, self._prompts(item)).logits > 0, reach=2)

    def _side(self, item: dict[str, Any]) -> int:
        return -(-max(item["image"].shape[1:]) // self.backbone.patch) * self.backbone.patch

    def _prompts(self, item: dict[str, Any]) -> Instances:
        if "prompts" in item:
            return item["prompts"].to(self.device)
        whole = Boxes(torch.tensor([[0, 0, 1, 1]]))
        return Instances((1, 1), gt_boxes=whole, gt_classes=torch.tensor([0])).to(self.device)

    def _decode(self, item: dict[str, Any], prompts: Instances) -> Instances:
        """Return the prompts, with `scores` and with `logits` over the square."""
        embedding = self.backbone(self.preprocess([item]).tensor)
        if len(prompts):
            boxes = _corners(prompts, item["image"].shape[1:]) / self._side(item)
            logits, qualities = self.sem_seg_head(embedding, boxes)
        else:
            size = [4 * side for side in embedding.shape[2:]]
            logits, qualities = embedding.new_empty(0, *size), embedding.new_empty(0)
        fields = {"scores": qualities, **prompts.get_fields(), "logits": logits}
        return Instances(prompts.image_size, **fields)

    def _instances(self, item: dict[str, Any], prompts: Instances) -> Instances:
        logits, size = prompts.logits, self.output_size(item)
        down, across = (
            _to_output(logits.shape[1], self._side(item), item["image"].shape[i + 1], size[i])
            for i in (0, 1)
        )
        masks = logits.new_empty(len(logits), *size, dtype=torch.bool)
        across = across.t().to(self.device)
        for rows, source, band in row_bands(down, len(logits) * size[1], self.device):
            masks[:, rows] = band @ (logits[:, source] @ across) > 0
        return Instances(
            size,
            pred_masks=masks,
            pred_boxes=Boxes(_corners(prompts, size)),
            scores=prompts.scores,
            pred_classes=prompts.gt_classes,
        )


def _corners(prompts: Instances, size: tuple[int, int]) -> Tensor:
    """Return the boxes (n, 4) in the pixels of the same photo at `size`."""
    down, across = (size[i] / prompts.image_size[i] for i in (0, 1))
    return prompts.gt_boxes.tensor * prompts.gt_boxes.tensor.new_tensor([across, down] * 2)


def _to_output(lines: int, padded: int, unpadded: int, output: int) -> Tensor:
    """Return resizing to the square, cropping and resizing again as one map, (output, lines)."""
    cropped = resize_matrix(lines, padded)[:unpadded]
    return F.interpolate(cropped.t()[None], output, mode="linear")[0].t().contiguous()
