"""OWL-ViT as a Detectron2 meta-architecture."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor

from token_adapter.d2.modeling.ready import Ready, best_first, in_pixels
from token_adapter.d2.modeling.result import Pending, Result, totals
from token_adapter.d2.modeling.tracing import resize_pixels, sides_of
from token_adapter.ops.sizes import free_sizes, share_of
from token_adapter.ops.transfer import to_device
from token_adapter.projects.hub_model import HubModel
from token_adapter.projects.owl.inputs import OwlInputs, class_prompts
from token_adapter.projects.owl.network import Network, load_network
from token_adapter.projects.owl.postprocess import best_pairs, distinct_objects, patch_importance


@META_ARCH_REGISTRY.register()
class TokenAdapterOwl(HubModel):
    """Returns `instances` without masks."""

    input_maker, runs_batches = OwlInputs, True

    def load_parts(self, cfg: CfgNode) -> tuple[Any, Any]:
        self.detections = cfg.TEST.DETECTIONS_PER_IMAGE
        network = load_network(cfg.MODEL.WEIGHTS, class_prompts(cfg))
        return network.backbone, network.head

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return ["detection"]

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
