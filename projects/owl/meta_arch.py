"""OWL-ViT as a Detectron2 meta-architecture."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor

from token_adapter.d2.checkpoint.preprocessing import honour_normalisation
from token_adapter.d2.checkpoint.repository import read_settings
from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.export.tracing import resize_pixels, sides_of
from token_adapter.d2.modeling.meta_arch import Found, MetaArch
from token_adapter.d2.modeling.ready import Ready, best_first, in_pixels
from token_adapter.ops.sizes import free_sizes, share_of
from token_adapter.projects.owl.inputs import OwlInputs, class_prompts, own_preprocessing, own_side
from token_adapter.projects.owl.network import Network, load_network
from token_adapter.projects.owl.postprocess import (
    USUAL_THRESHOLD,
    Detections,
    best_pairs,
    distinct_objects,
    patch_importance,
)


@META_ARCH_REGISTRY.register()
class TokenAdapterOwl(MetaArch):
    """Returns `instances` without masks."""

    input_maker = OwlInputs
    borrows_blocks = loads_own_weights = open_vocabulary = runs_batches = True
    pretrained_keys = ("MODEL.WEIGHTS",)
    usual_threshold = USUAL_THRESHOLD

    def build(self, cfg: CfgNode) -> None:
        require_choice(cfg, "TEST.AUG.ENABLED", [False])
        require_choice(cfg, "TEST.PAD_MULTIPLE", [0])  # all inputs have one size
        network = load_network(cfg.MODEL.WEIGHTS, class_prompts(cfg))
        self.backbone, self.sem_seg_head = network.backbone, network.head
        require_choice(cfg, "MODEL.OWL.PATCH_SIZE", [self.backbone.patch])
        preprocessing = own_preprocessing(cfg.MODEL.WEIGHTS)
        own_side(preprocessing, cfg.INPUT.MAX_SIZE_TEST)  # refuses any but a square
        honour_normalisation(self, preprocessing)
        self.prepare.mode = preprocessing.mode(OwlInputs.mode)
        self.size_divisibility = self.backbone.patch
        self.detections = cfg.TEST.DETECTIONS_PER_IMAGE

    @classmethod
    def checkpoint_keys(cls, cfg: CfgNode) -> dict[str, int]:
        """Return the config keys that the weights decide."""
        source = cfg.MODEL.WEIGHTS
        vision = read_settings(source, "config.json", "MODEL.WEIGHTS").get("vision_config") or {}
        side = own_side(own_preprocessing(source), vision.get("image_size", 768))
        return {"INPUT.MAX_SIZE_TEST": side, "MODEL.OWL.PATCH_SIZE": vision.get("patch_size", 32)}

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return ["detection"]

    @classmethod
    def usual_side(cls, cfg: CfgNode) -> int:
        return cfg.INPUT.MAX_SIZE_TEST

    def ready(self) -> Ready:
        return ReadyOwl(self)

    def network(self) -> Network:
        return Network(self.backbone, self.sem_seg_head)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        patches = self.backbone(images)[:, 1:]
        return [patches.unflatten(1, self.backbone.grid_size(images)).permute(0, 3, 1, 2)]

    @torch.no_grad()
    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        return [
            {"instances": self._instances(best_pairs(logits, boxes, self.detections), item)}
            for item, logits, boxes in self._raw_outputs(batched_inputs)
        ]

    def find(self, item: dict[str, Any], threshold: float) -> Found:
        return self.find_all([item], threshold)[0]

    @torch.no_grad()
    def find_all(self, batch: list[dict[str, Any]], threshold: float) -> list[Found]:
        every = (
            self._instances(distinct_objects(logits, boxes, self.detections), item)
            for item, logits, boxes in self._raw_outputs(batch)
        )
        return [Found([one[(one.scores >= threshold) & (one.scores > 0)]]) for one in every]

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        ((_, logits, _),) = self._raw_outputs([item])
        return patch_importance(logits).view(self._padded_grid(item))

    def _raw_outputs(
        self, batched_inputs: list[dict[str, Any]]
    ) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
        """Yield each input, its logits and its boxes. Only inputs of one size share a pass."""
        for _, group in groupby(batched_inputs, self._padded_grid):
            items = list(group)
            outputs = self.network()(self.preprocess(items).tensor)
            yield from zip(items, outputs["pred_logits"], outputs["pred_boxes"], strict=True)

    def _padded_grid(self, item: dict[str, Any]) -> list[int]:
        return [-(-side // self.backbone.patch) for side in item["image"].shape[1:]]

    def _instances(self, found: Detections, item: dict[str, Any]) -> Instances:
        size, grid = self.output_size(item), self._padded_grid(item)
        height, width = (
            size[i] * grid[i] * self.backbone.patch / item["image"].shape[i + 1] for i in (0, 1)
        )
        boxes = Boxes(found.boxes * found.boxes.new_tensor([width, height, width, height]))
        return Instances(size, pred_boxes=boxes, scores=found.scores, pred_classes=found.classes)


class ReadyOwl(Ready):
    outputs = ("scores", "classes", "boxes")

    def resized(self, pixels: Tensor) -> Tensor:
        prepare = self.prepare
        side = prepare.patch * share_of(prepare.side, prepare.scale, 1 / prepare.patch)
        return resize_pixels(pixels, (side, side), prepare.mode).view(3, side, side)

    def predict(self, image: Tensor, size: Any, threshold: Tensor) -> list[Tensor]:
        with free_sizes(False):
            raw = self.model.network()(image[None])
        found = distinct_objects(raw["pred_logits"][0], raw["pred_boxes"][0], self.model.detections)
        order = best_first(found.scores.where(found.scores > 0, -1), threshold)
        boxes = in_pixels(found.boxes[order], sides_of(size))
        return [found.scores[order], found.classes[order], boxes]
