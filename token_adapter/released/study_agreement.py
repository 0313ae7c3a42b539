"""How far two runs' predictions for one image agree, from 0 to 1."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import numpy as np
import torch
from pycocotools import mask as rle
from torch import Tensor


def summarise(output: dict[str, Any]) -> dict[str, Any]:
    """Keep only what `agreement` reads: class maps, and instances with their masks encoded."""
    summary: dict[str, Any] = {}
    if "sem_seg" in output:
        summary["semantic"] = output["sem_seg"].max(dim=0).indices.cpu()
    if "panoptic_seg" in output:
        ids, segments = output["panoptic_seg"]
        classes = torch.tensor([-1, *(segment["category_id"] for segment in segments)])
        summary["panoptic"] = classes[ids.cpu().long()]
    if "instances" in output:
        found = output["instances"].to("cpu")
        masks = [rle.encode(np.asfortranarray(mask)) for mask in found.pred_masks.numpy()]
        summary["instances"] = found.pred_classes, found.scores, masks
    return summary


def agreement(first: dict[str, Any], second: dict[str, Any]) -> float:
    """Average over the tasks: the share of pixels with equal class, or the instances' overlap."""
    return fmean(
        _overlap(first[task], second[task])
        if task == "instances"
        else float((first[task] == second[task]).float().mean())
        for task in first
    )


def _overlap(
    first: tuple[Tensor, Tensor, list[Any]], second: tuple[Tensor, Tensor, list[Any]]
) -> float:
    """Average each instance's best IoU in its class, both ways, weighted by its score squared."""
    weights = torch.cat([first[1], second[1]]).square()
    if not weights.any():
        return 1.0
    if not first[2] or not second[2]:
        return 0.0
    iou = torch.from_numpy(rle.iou(first[2], second[2], [0] * len(second[2])))
    iou = iou * (first[0][:, None] == second[0])
    return float((torch.cat([iou.amax(dim=1), iou.amax(dim=0)]) * weights).sum() / weights.sum())
