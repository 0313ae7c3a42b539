"""MaskDINO in a ready ONNX file."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from token_adapter.d2.export.cores import Core
from token_adapter.projects.maskdino.boxes import to_corners
from token_adapter.projects.maskdino.postprocess import Postprocessor


class InstanceCore(Core):
    def __init__(self, network: nn.Module, post: Postprocessor) -> None:
        super().__init__(network)
        self.detections = post.detections
        self.things = None if post.things is None else torch.tensor(sorted(post.things))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        raw = self.network(images)
        logits, boxes = raw["pred_logits"][0], raw["pred_boxes"][0]
        count = logits.shape[1]
        scores, pairs = logits.sigmoid().flatten().topk(min(self.detections, logits.numel()))
        if self.things is not None:
            is_thing = (pairs[:, None] % count == self.things).any(dim=1)
            scores, order = torch.where(is_thing, scores, -1.0).topk(len(scores))
            pairs = pairs[order]
        return raw | {
            "top_scores": scores,
            "top_classes": pairs % count,
            "top_boxes": to_corners(boxes[pairs // count]),
            "top_masks": raw["pred_masks"][:, pairs // count],
        }
