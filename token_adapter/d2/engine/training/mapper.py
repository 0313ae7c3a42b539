"""From a dataset's record to an augmented image with one mask per segment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Instances
from numpy.typing import NDArray
from pycocotools import mask as rle
from torch.nn import functional as F

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import (
    read_record_photo,
    read_record_segments,
    read_semantic_labels,
)
from token_adapter.d2.data.metadata import IGNORED
from token_adapter.d2.data.shapes import encoded
from token_adapter.metrics.runs import relabelled

MAPPERS = "coco_instance_lsj", "coco_panoptic_lsj", "coco_instance_detr", "mask_former_semantic"
PAD_GREY = 128

Segment = tuple[int, NDArray[Any]]  # class, mask (H, W)


class TrainingMapper:
    def __init__(
        self, cfg: CfgNode, augmentations: Sequence[T.Augmentation] = (), pad_to: int = 0
    ) -> None:
        self.reads_bgr, self.pad_to = cfg.INPUT.FORMAT == "BGR", pad_to
        self.is_semantic = cfg.INPUT.DATASET_MAPPER_NAME == "mask_former_semantic"
        self.augmentations = T.AugmentationList(list(augmentations))

    def __call__(self, record: Record) -> Record:
        photo = read_record_photo(record)
        labels, classes = self._label_image(record, photo.shape[:2])
        augmented = T.AugInput(
            photo[..., ::-1] if self.reads_bgr else photo,
            sem_seg=None if labels is None else labels.astype(np.float32),  # exact below 2 ** 24
        )
        transforms = self.augmentations(augmented)
        size = augmented.image.shape[:2]
        if labels is None:
            segments = _instance_segments(record, transforms, size)
        else:
            segments = [(index, augmented.sem_seg == value) for value, index in classes.items()]
        # The original's panoptic mapper keeps what the crop removed, as a target with no pixels.
        segments = [(category, mask) for category, mask in segments if mask.any()]

        padding = 0, max(0, self.pad_to - size[1]), 0, max(0, self.pad_to - size[0])
        pixels = torch.from_numpy(augmented.image.transpose(2, 0, 1).copy())
        stacked = np.array([mask for _, mask in segments], dtype=bool).reshape(-1, *size)
        masks = BitMasks(F.pad(torch.from_numpy(stacked), padding))
        instances = Instances(
            masks.image_size,
            gt_classes=torch.tensor([category for category, _ in segments], dtype=torch.long),
            gt_boxes=masks.get_bounding_boxes(),
            gt_masks=masks.tensor,
        )
        return {"image": F.pad(pixels, padding, value=PAD_GREY), "instances": instances}

    def _label_image(
        self, record: Record, size: tuple[int, ...]
    ) -> tuple[NDArray[Any] | None, dict[int, int]]:
        """Return the labels (H, W), and the class of each value in them that is a target."""
        labels: NDArray[Any]
        segments = record.get("segments_info", ())
        if "pan_seg_file_name" in record and not self.is_semantic:
            classes = {s["id"]: s["category_id"] for s in segments if not s.get("iscrowd")}
            return read_record_segments(record, size), classes
        if "sem_seg_file_name" in record and (self.is_semantic or "annotations" not in record):
            labels = read_semantic_labels(record, size)
        elif "pan_seg_file_name" in record:
            classes = {segment["id"]: segment["category_id"] for segment in segments}
            labels = relabelled(read_record_segments(record, size), classes, IGNORED)
        else:
            return None, {}
        return labels, {index: index for index in np.unique(labels).tolist() if index != IGNORED}


def build_mapper(cfg: CfgNode) -> TrainingMapper:
    """Augment as the original's mapper of the same name does."""
    inputs, crop = cfg.INPUT, cfg.INPUT.CROP
    flip = []
    if inputs.RANDOM_FLIP != "none":
        is_vertical = inputs.RANDOM_FLIP == "vertical"
        flip.append(T.RandomFlip(horizontal=not is_vertical, vertical=is_vertical))
    if inputs.DATASET_MAPPER_NAME.endswith("lsj"):  # large-scale jitter
        side = inputs.IMAGE_SIZE
        scale = T.ResizeScale(inputs.MIN_SCALE, inputs.MAX_SCALE, side, side)
        return TrainingMapper(cfg, [scale, T.RandomCrop("absolute", (side, side)), *flip], side)

    resize = T.ResizeShortestEdge(
        inputs.MIN_SIZE_TRAIN, inputs.MAX_SIZE_TRAIN, inputs.MIN_SIZE_TRAIN_SAMPLING
    )
    size = [int(side) for side in crop.SIZE] if crop.TYPE.startswith("absolute") else crop.SIZE
    if inputs.DATASET_MAPPER_NAME == "coco_instance_detr":
        shrink = T.ResizeShortestEdge([400, 500, 600], sample_style="choice")
        crops = T.AugmentationList([shrink, T.RandomCrop(crop.TYPE, size)] if crop.ENABLED else [])
        return TrainingMapper(cfg, [*flip, T.RandomApply(crops, 0.5), resize])

    augmentations = [resize]
    if crop.ENABLED:
        most = crop.SINGLE_CATEGORY_MAX_AREA
        augmentations.append(T.RandomCrop_CategoryAreaConstraint(crop.TYPE, size, most, IGNORED))
    if inputs.COLOR_AUG_SSD:
        from detectron2.projects.point_rend import ColorAugSSDTransform  # it registers heads

        augmentations.append(ColorAugSSDTransform(inputs.FORMAT))
    return TrainingMapper(cfg, augmentations + flip, inputs.SIZE_DIVISIBILITY)


def _instance_segments(
    record: Record, transforms: T.Transform, size: tuple[int, int]
) -> list[Segment]:
    segments = []
    for annotation in record.get("annotations", ()):
        shape = annotation["segmentation"]
        if annotation["iscrowd"]:
            continue
        if isinstance(shape, list):
            # Clipping polygons to the crop would need shapely; drawing them clips anyway.
            moved = (transforms.apply_coords(np.reshape(p, (-1, 2)).astype(float)) for p in shape)
            mask = rle.decode(encoded([polygon.flatten() for polygon in moved], *size))
        else:
            mask = transforms.apply_segmentation(rle.decode(shape))
        segments.append((annotation["category_id"], mask))
    return segments
