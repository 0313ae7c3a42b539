"""SAM and SAM 2 as Detectron2 meta-architectures."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from token_adapter.d2.checkpoint.hub import load_pretrained
from token_adapter.d2.checkpoint.preprocessing import honour_normalisation
from token_adapter.d2.checkpoint.repository import read_settings
from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.inputs import channels_first
from token_adapter.d2.modeling.meta_arch import Found, MetaArch
from token_adapter.ops.bands import resize_matrix, row_bands
from token_adapter.projects.boundaries import region_importance
from token_adapter.projects.owl.postprocess import USUAL_THRESHOLD
from token_adapter.projects.sam.hiera import HieraHead, HieraTower
from token_adapter.projects.sam.inputs import Sam2Inputs, SamInputs
from token_adapter.projects.sam.network import Head, Network, Tower, by_name
from token_adapter.reduction.zoom import Zoom

MASK_PIXELS_AT_ONCE = 2**28


class _Decoded(NamedTuple):
    prompts: Instances  # with `scores`, and with `logits` over the square
    ways_back: list[Callable[[int, int], Tensor]]  # per axis, as `Axis.way_back`


@META_ARCH_REGISTRY.register()
class TokenAdapterSam(MetaArch):
    """Returns `instances`: for each of the input's `prompts`, its box, its class and a mask.

    The score is the prompt's own or, if it has none, the IoU that SAM expects. An input
    without `prompts` has one, the whole image.
    """

    input_maker: type[SamInputs] = SamInputs
    borrows_blocks = loads_own_weights = open_vocabulary = True
    pretrained_keys = ("MODEL.WEIGHTS", "MODEL.SAM.FINDER")
    usual_threshold = USUAL_THRESHOLD
    zooms = False

    def build(self, cfg: CfgNode) -> None:
        require_choice(cfg, "TEST.AUG.ENABLED", [False])
        require_choice(cfg, "TEST.PAD_MULTIPLE", [0])  # all inputs have one size
        self.backbone, self.sem_seg_head = self._parts(cfg.MODEL.WEIGHTS)
        require_choice(cfg, "MODEL.SAM.PATCH_SIZE", [self.backbone.patch])
        preprocessing, _ = self.input_maker.own_preprocessing(cfg.MODEL.WEIGHTS)
        honour_normalisation(self, preprocessing)
        self.prepare.mode = preprocessing.mode(SamInputs.mode)
        self.size_divisibility = self.backbone.patch

    @staticmethod
    def _parts(source: str) -> tuple[Tower | HieraTower, Head]:
        sam = load_pretrained("SamModel", source)
        return Tower(sam.vision_encoder), Head(sam)

    @classmethod
    def checkpoint_keys(cls, cfg: CfgNode) -> dict[str, int]:
        """Return the config keys that the weights decide."""
        source = cfg.MODEL.WEIGHTS
        vision = read_settings(source, "config.json", "MODEL.WEIGHTS").get("vision_config") or {}
        patch = vision.get("patch_size", cfg.MODEL.SAM.PATCH_SIZE)
        _, side = cls.input_maker.own_preprocessing(source)
        return {"INPUT.MAX_SIZE_TEST": side, "MODEL.SAM.PATCH_SIZE": patch}

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return ["prompted"]

    @classmethod
    def benchmarked(cls, cfg: CfgNode) -> tuple[str, int]:
        return "backbone", cls.usual_side(cfg)

    @classmethod
    def usual_side(cls, cfg: CfgNode) -> int:
        return cfg.INPUT.MAX_SIZE_TEST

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
        pictures = [{"image": _picture(one, self.zoom_of(one), side)} for one in batched_inputs]
        images = super().preprocess(pictures)
        height, width = images.tensor.shape[2:]
        square = F.pad(images.tensor, (0, side - width, 0, side - height))
        return ImageList(square, images.image_sizes)

    def _encode(self, item: dict[str, Any]) -> dict[str, Tensor]:
        return by_name(self.backbone(self.preprocess([item]).tensor))

    def embedding(self, item: dict[str, Any]) -> dict[str, Tensor] | None:
        return None if self.zooms else self._encode(item)

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        return [{"instances": self._instances(item, self._decode(item))} for item in batched_inputs]

    @torch.no_grad()
    def find(self, item: dict[str, Any], threshold: float) -> Found:
        prompts = item.get("candidates", _prompts(item))
        if prompts.has("scores"):
            prompts = prompts[prompts.scores >= threshold]
        if not len(prompts):
            return Found([])
        decoded, (height, width) = self._decode(item | {"prompts": prompts}), self.output_size(item)
        step = max(1, MASK_PIXELS_AT_ONCE // (height * width))
        parts = (decoded.prompts[start : start + step] for start in range(0, len(prompts), step))
        return Found(self._instances(item, decoded._replace(prompts=some)) for some in parts)

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        return region_importance(self._decode(item).prompts.logits > 0, reach=2)

    def _side(self, item: dict[str, Any]) -> int:
        return -(-max(item["image"].shape[1:]) // self.size_divisibility) * self.size_divisibility

    def _decode(self, item: dict[str, Any]) -> _Decoded:
        prompts, side, zoom = _prompts(item), self._side(item), self.zoom_of(item)
        maps = [*(item.get("features") or self._encode(item)).values()]
        if zoom is None:
            boxes = _corners(prompts, item["image"].shape[1:]) / side
            ways_back = [self._way_back(side, own) for own in item["image"].shape[1:]]
        else:
            boxes, ways_back = zoom.boxes(_corners(prompts, (1, 1))), [one.way_back for one in zoom]
        if len(prompts):
            logits, qualities = self.sem_seg_head(maps, boxes.to(self.device), self.zooms)
        else:
            size = [4 * lines for lines in maps[0].shape[2:]]
            logits, qualities = maps[0].new_empty(0, *size), maps[0].new_empty(0)
        fields = {"scores": qualities, **prompts.to(self.device).get_fields(), "logits": logits}
        return _Decoded(Instances(prompts.image_size, **fields), ways_back)

    def _way_back(self, side: int, unpadded: int) -> Callable[[int, int], Tensor]:
        return partial(_without_padding, side, unpadded)

    def _instances(self, item: dict[str, Any], decoded: _Decoded) -> Instances:
        prompts, size = decoded.prompts, self.output_size(item)
        logits = prompts.logits
        down, across = (decoded.ways_back[i](logits.shape[i + 1], size[i]) for i in (0, 1))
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


@META_ARCH_REGISTRY.register()
class TokenAdapterSam2(TokenAdapterSam):
    input_maker = Sam2Inputs

    @staticmethod
    def _parts(source: str) -> tuple[Tower | HieraTower, Head]:
        sam = load_pretrained("Sam2Model", source)
        return HieraTower(sam), HieraHead(sam)

    def _way_back(self, side: int, unpadded: int) -> Callable[[int, int], Tensor]:
        """Only a picture that someone else has resized is padded."""
        return resize_matrix if side == unpadded else super()._way_back(side, unpadded)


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


def _without_padding(padded: int, unpadded: int, lines: int, output: int) -> Tensor:
    """Return resizing to the square, cropping and resizing again as one map, (output, lines)."""
    cropped = resize_matrix(lines, padded)[:unpadded]
    return F.interpolate(cropped.t()[None], output, mode="linear")[0].t().contiguous()
