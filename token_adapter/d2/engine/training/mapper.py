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
from token_adapter.d2.data.datasets import read_record_photo, read_record_segments
from token_adapter.d2.data.shapes import encoded
from token_adapter.errors import InputError

PAD_GREY = 128

Segment = tuple[int, NDArray[Any]]  # class, mask (H, W)


class TrainingMapper:
    def __init__(
        self, image_format: str, augmentations: Sequence[T.Augmentation] = (), pad_to: int = 0
    ) -> None:
        self.image_format, self.pad_to = image_format, pad_to
        self.augmentations = T.AugmentationList(list(augmentations))

    def __call__(self, record: Record) -> Record:
        photo = read_record_photo(record)
        augmented = T.AugInput(photo[..., ::-1] if self.image_format == "BGR" else photo)
        transforms = self.augmentations(augmented)
        size = augmented.image.shape[:2]
        if "pan_seg_file_name" in record:
            segments = _panoptic_segments(record, transforms, photo.shape[:2])
        else:
            segments = _instance_segments(record, transforms, size)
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


def large_scale_jitter(cfg: CfgNode) -> TrainingMapper:
    """Flip, scale by a wide random factor, then crop or pad to a square."""
    side, flip = cfg.INPUT.IMAGE_SIZE, cfg.INPUT.RANDOM_FLIP
    augmentations = [
        T.ResizeScale(cfg.INPUT.MIN_SCALE, cfg.INPUT.MAX_SCALE, side, side),
        T.RandomCrop("absolute", (side, side)),
    ]
    if flip != "none":
        augmentations.append(
            T.RandomFlip(horizontal=flip != "vertical", vertical=flip == "vertical")
        )
    return TrainingMapper(cfg.INPUT.FORMAT, augmentations, pad_to=side)


def _panoptic_segments(
    record: Record, transforms: T.Transform, size: tuple[int, ...]
) -> list[Segment]:
    # Ids are below 2 ** 24, so float32 holds them exactly.
    ids = read_record_segments(record, size).astype(np.float32)
    ids = transforms.apply_segmentation(ids)
    wanted = (segment for segment in record["segments_info"] if not segment.get("iscrowd"))
    return [(segment["category_id"], ids == segment["id"]) for segment in wanted]


def _instance_segments(
    record: Record, transforms: T.Transform, size: tuple[int, int]
) -> list[Segment]:
    segments = []
    for annotation in record["annotations"]:
        shape = annotation.get("segmentation")
        if annotation.get("iscrowd"):
            continue
        if not shape:
            raise InputError(f"an annotation of {record['file_name']} has no segmentation")
        if isinstance(shape, list):
            # Clipping polygons to the crop would need shapely; drawing them clips anyway.
            moved = (transforms.apply_coords(np.reshape(p, (-1, 2)).astype(float)) for p in shape)
            mask = rle.decode(encoded([p.flatten() for p in moved], *size))
        else:
            if isinstance(shape["counts"], list):
                shape = rle.frPyObjects(shape, *shape["size"])
            mask = transforms.apply_segmentation(rle.decode(shape))
        segments.append((annotation["category_id"], mask))
    return segments
