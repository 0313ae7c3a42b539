"""OWL-ViT as a Detectron2 meta-architecture."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor

from token_adapter.d2.checkpoint.preprocessing import honour_normalisation
from token_adapter.d2.checkpoint.repository import read_settings
from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.ready import Ready, best_first, in_pixels
from token_adapter.d2.modeling.result import Pending, Result, totals
from token_adapter.d2.modeling.tracing import resize_pixels, sides_of
from token_adapter.ops.sizes import free_sizes, share_of
from token_adapter.ops.transfer import to_device
from token_adapter.projects.owl.inputs import OwlInputs, class_prompts, own_preprocessing, own_side
from token_adapter.projects.owl.network import Network, load_network
from token_adapter.projects.owl.postprocess import (
    USUAL_THRESHOLD,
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

    def launch(self, batch: list[dict[str, Any]], threshold: float | None) -> list[Pending]:
        raw, pendings = self.network()(self.preprocess(batch).tensor), []
        choose, sums = best_pairs if threshold is None else distinct_objects, totals(raw.values())
        for index, item in enumerate(batch):
            logits, boxes = raw["pred_logits"][index], raw["pred_boxes"][index]
            scores, classes, corners = choose(logits, boxes, self.detections)
            tensors = {"scores": scores, "classes": classes, "total": sums[index]}
            tensors["boxes"] = corners * to_device(self._padded_sides(item), self.device)
            if threshold is not None:
                tensors["kept"] = (scores >= threshold) & (scores > 0)
            pendings.append(Pending(tensors, partial(Result.from_tensors, width=0)))
        return pendings

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        images = self.preprocess([item]).tensor
        logits = self.network()(images)["pred_logits"][0]
        return patch_importance(logits).view(self.backbone.grid_size(images))

    def _padded_sides(self, item: dict[str, Any]) -> Tensor:
        """Return the padded input's width, height, width and height in the output's pixels."""
        sides = zip(
            self.output_size(item), self.padded_size(item), item["image"].shape[1:], strict=True
        )
        height, width = (output * padded / unpadded for output, padded, unpadded in sides)
        return torch.tensor([width, height, width, height])


class ReadyOwl(Ready):
    outputs = ("scores", "classes", "boxes")

    def resized(self, pixels: Tensor) -> Tensor:
        prepare = self.prepare
        side = prepare.patch * share_of(prepare.side, prepare.scale, 1 / prepare.patch)
        return resize_pixels(pixels, (side, side), prepare.mode).view(3, side, side)

    def predict(self, image: Tensor, size: Any, threshold: Tensor) -> list[Tensor]:
        with free_sizes(False):
            raw = self.model.network()(image[None])
        logits, boxes = raw["pred_logits"][0], raw["pred_boxes"][0]
        scores, classes, corners = distinct_objects(logits, boxes, self.model.detections)
        order = best_first(scores.where(scores > 0, -1), threshold)
        return [scores[order], classes[order], in_pixels(corners[order], sides_of(size))]
