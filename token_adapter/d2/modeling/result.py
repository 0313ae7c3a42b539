"""A model's result for one image, and the tensors from which the host makes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from token_adapter.metrics.ap import Objects
from token_adapter.metrics.features import Features
from token_adapter.metrics.pq import Segments
from token_adapter.metrics.runs import encode_masks, relabelled
from token_adapter.ops.transfer import pack_bits, unpack_bits


class Result(NamedTuple):
    """What a model predicts for one image, or what the labels say. A missing part is None.

    All but the features is on the host, and the objects' masks are COCO's run lengths.
    """

    objects: Objects | None = None
    segments: Segments | None = None
    classes: Tensor | None = None  # (H, W): semantic classes; negative is unlabelled
    features: Features | None = None
    seconds: Mapping[str, float] | None = None  # by part of the model, where the pass was timed
    overflowed: bool = False  # in fp16, so this is the result in fp32

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], width: int) -> Result:
        """Read, on the host, whichever of these there are, for an image of that width.

        - `scores` (n,), `classes` (n,), `boxes` (n, 4) and `masks` (n, H, ceil(W / 8)), as bits.
        - `kept` (n,): which of those objects count.
        - `labels` (H, W): semantic classes.
        """
        objects = None
        if "scores" in tensors:
            masks = encode_masks(tensors["masks"], width) if "masks" in tensors else None
            objects = Objects(tensors["classes"], tensors["boxes"], tensors["scores"], masks=masks)
            objects = _select(objects, tensors.get("kept", torch.ones(len(objects.classes))))
        return cls(objects, classes=tensors.get("labels"))

    @classmethod
    def from_output(cls, output: Mapping[str, Any]) -> Result:
        """Read one of Detectron2's outputs, or of `Predictor`'s."""
        tensors, width, segments = {}, 0, None
        if "instances" in output:
            instances = output["instances"].to("cpu")
            tensors = {"scores": instances.scores, "classes": instances.pred_classes}
            tensors["boxes"] = instances.pred_boxes.tensor
            if instances.has("pred_masks"):
                width = instances.pred_masks.shape[2]
                tensors["masks"] = pack_bits(instances.pred_masks.bool())
        if "panoptic_seg" in output:
            ids, infos = output["panoptic_seg"]
            segments = Segments(ids.cpu(), {info["id"]: info["category_id"] for info in infos})
        if "labels" in output:
            tensors["labels"] = output["labels"].cpu()
        elif "sem_seg" in output:
            best = output["sem_seg"].max(dim=0)
            if not best.values.isfinite().all():
                raise FloatingPointError("the model's class scores are not finite")
            tensors["labels"] = best.indices.to("cpu", torch.int32)
        return cls.from_tensors(tensors, width)._replace(segments=segments)

    def with_classes(self, wanted: Collection[int]) -> Result:
        """Keep these classes. Pixels of the others then belong to nothing."""
        objects, segments, classes = self.objects, self.segments, self.classes
        if objects is not None:
            objects = _select(objects, torch.isin(objects.classes, torch.tensor(list(wanted))))
        if segments is not None and not {*segments.classes.values()} <= {*wanted}:
            kept = {key: index for key, index in segments.classes.items() if index in wanted}
            ids = relabelled(segments.ids, {key: key for key in kept}, 0)
            segments = Segments(torch.from_numpy(ids), kept)
        if classes is not None:
            classes = torch.from_numpy(relabelled(classes, {index: index for index in wanted}, -1))
        return self._replace(objects=objects, segments=segments, classes=classes)

    def clipped(self, height: int, width: int) -> Result:
        """Cut the boxes to the image. They are scored as the model gave them, and shown so."""
        if self.objects is None:
            return self
        boxes = self.objects.boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
        return self._replace(objects=self.objects._replace(boxes=boxes))


class Pending(NamedTuple):
    """One image of a pass that is queued on the device.

    The inference loop copies `tensors` to the host, checks that they are finite, and gives them
    to `finish`.
    """

    tensors: dict[str, Tensor]
    finish: Callable[[dict[str, Tensor]], Result]

    @classmethod
    def ready(cls, result: Result, total: Tensor) -> Pending:
        """For a result that needs no work on the host, but the check of its `total`."""
        return cls({"total": total}, lambda _: result)


def totals(batches: Iterable[Tensor]) -> Tensor:
    """Sum tensors (B, ...) by image, (B,): the quickest way to see if all values are finite.

    Thresholds would turn values that are not into "nothing found".
    """
    sums = [batch.sum(tuple(range(1, batch.dim())), dtype=torch.float32) for batch in batches]
    return torch.stack(sums).sum(dim=0)


def instances_of(tensors: Mapping[str, Tensor], size: tuple[int, int]) -> Instances:
    """Like `Result.from_tensors`, but return Detectron2's instances, on the tensors' device."""
    instances = Instances(
        size,
        pred_boxes=Boxes(tensors["boxes"]),
        scores=tensors["scores"],
        pred_classes=tensors["classes"],
    )
    if "masks" in tensors:
        instances.pred_masks = unpack_bits(tensors["masks"], size[1])
    is_whole = "kept" not in tensors or tensors["kept"].all()
    return instances if is_whole else instances[tensors["kept"]]


def segments_info(segments: Segments, things: Collection[int]) -> list[dict[str, Any]]:
    """Describe the segments as Detectron2 does."""
    return [
        {"id": key, "isthing": index in things, "category_id": index}
        for key, index in segments.classes.items()
    ]


def _select(objects: Objects, is_kept: Tensor) -> Objects:
    assert objects.scores is not None
    kept = is_kept.nonzero()[:, 0]
    masks = None if objects.masks is None else [objects.masks[index] for index in kept.tolist()]
    return Objects(objects.classes[kept], objects.boxes[kept], objects.scores[kept], masks=masks)
