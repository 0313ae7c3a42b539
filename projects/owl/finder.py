"""OWL-ViT as a source of boxes for another model: unreduced, in float32, at its own size."""

from __future__ import annotations

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from torch.nn import functional as F

from token_adapter.d2.checkpoint.hub import tune_linear_layers
from token_adapter.projects.owl.inputs import OwlInputs, class_prompts
from token_adapter.projects.owl.network import load_network
from token_adapter.projects.owl.postprocess import distinct_objects


class Finder:
    def __init__(self, cfg: CfgNode, source: str, key: str) -> None:
        self.device, self.detections = cfg.MODEL.DEVICE, cfg.TEST.DETECTIONS_PER_IMAGE
        self.network = load_network(source, class_prompts(cfg), key).to(self.device)
        preprocessing, self.side = OwlInputs.stored_preprocessing(source, key)
        self.mode = preprocessing.mode(OwlInputs.mode)
        self.normalisation = preprocessing.normalisation
        tune_linear_layers(self.network)

    @torch.no_grad()
    def __call__(self, photo: NDArray[np.uint8]) -> Instances:
        """Return the distinct objects in an RGB photo, best first, with boxes inside it."""
        height, width = photo.shape[:2]
        pixels = torch.tensor(photo).permute(2, 0, 1)[None]
        image = F.interpolate(pixels, self.side, mode=self.mode, antialias=True)
        mean, std = torch.tensor(self.normalisation)[..., None, None]
        outputs = self.network(((image - mean) / std).to(self.device))
        logits, boxes = outputs["pred_logits"][0].cpu(), outputs["pred_boxes"][0].cpu()
        scores, classes, shares = distinct_objects(logits, boxes, self.detections)
        corners = Boxes(shares.clamp(0, 1) * shares.new_tensor([width, height, width, height]))
        objects = Instances(
            (height, width), pred_boxes=corners, scores=scores, pred_classes=classes
        )
        return objects[scores > 0]
