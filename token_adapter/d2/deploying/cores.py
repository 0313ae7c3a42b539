"""The part of a ready ONNX file that has fixed shapes: from the canvas to n candidates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.projects.maskdino.boxes import to_corners
from token_adapter.projects.owl.postprocess import distinct_objects

# Near-equal scores may trade places, so these are checked through the raw outputs beside them.
CHOSEN = "top_scores", "top_classes", "top_boxes", "top_masks", "top_labels"


class Core(nn.Module):
    """Returns the raw outputs, and then the candidates, best first, with boxes as shares.

    A candidate that is never wanted scores -1.
    """

    def __init__(self, model: Any, task: str) -> None:
        super().__init__()
        self.network, self.task = model.network(), task
        if task == "instance":
            self.detections, things = model.postprocessor.detections, model.postprocessor.things
            self.things = None if things is None else torch.tensor(sorted(things))
        elif task == "detection":
            self.detections = model.detections

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        raw = self.network(images)
        if self.task == "semantic":
            if "logits" not in raw:
                raise InputError("--scope ready needs this model's instances: set INSTANCE_ON")
            return raw | {"top_labels": raw["logits"].argmax(dim=1, keepdim=True).int()}
        logits, boxes = raw["pred_logits"][0], raw["pred_boxes"][0]
        if self.task == "detection":
            scores, classes, corners = distinct_objects(logits, boxes, self.detections)
            scores, order = torch.where(scores > 0, scores, -1.0).topk(len(scores))
            chosen = {"top_classes": classes[order], "top_boxes": corners[order]}
            return raw | chosen | {"top_scores": scores}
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
