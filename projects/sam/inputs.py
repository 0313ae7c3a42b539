"""SAM's way of resizing a photo, and the boxes that prompt it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, BoxMode, Instances
from numpy.typing import NDArray

from token_adapter.d2.modeling.inputs import PatchInputs
from token_adapter.projects.owl.finder import Finder
from token_adapter.projects.owl.postprocess import USUAL_THRESHOLD


class SamInputs(PatchInputs):
    """A dataset's photo is prompted with its labelled boxes, and any other with OWL-ViT's."""

    patch_key, stretches = "MODEL.SAM.PATCH_SIZE", False

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.cfg = cfg.clone()

    @cached_property
    def finder(self) -> Finder:
        return Finder(self.cfg, self.cfg.MODEL.SAM.FINDER, "MODEL.SAM.FINDER")

    def load_helpers(self) -> None:
        _ = self.finder

    def __call__(self, photo: NDArray[np.uint8]) -> dict[str, Any]:
        """`candidates` holds all that the finder detected, for a caller with another threshold."""
        objects = self.finder(photo)
        candidates = Instances(
            objects.image_size,
            gt_boxes=objects.pred_boxes,
            gt_classes=objects.pred_classes,
            scores=objects.scores,
        )
        prompts = candidates[candidates.scores >= USUAL_THRESHOLD]
        return super().__call__(photo) | {"prompts": prompts, "candidates": candidates}

    def of_record(self, photo: NDArray[np.uint8], record: dict[str, Any]) -> dict[str, Any]:
        objects = [label for label in record.get("annotations", []) if not label.get("iscrowd")]
        corners = [
            BoxMode.convert(list(map(float, label["bbox"])), label["bbox_mode"], BoxMode.XYXY_ABS)
            for label in objects
        ]
        prompts = Instances(
            photo.shape[:2],
            gt_boxes=Boxes(torch.tensor(corners)),
            gt_classes=torch.tensor([label["category_id"] for label in objects], dtype=torch.int64),
        )
        return super().__call__(photo) | {"prompts": prompts}


class Sam2Inputs(SamInputs):
    stretches = True
