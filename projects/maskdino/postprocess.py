"""From one image's raw outputs to instances, a panoptic map and semantic scores.

Shapes: Q queries, K classes, and an output of H x W.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.bands import CPU_BAND_VALUES, resized_bands
from token_adapter.ops.linear import Dense, linear
from token_adapter.projects.maskdino.boxes import to_corners
from token_adapter.projects.maskdino.masks import Masks

LOWEST_SCORE = 0.1


class TopPairs(NamedTuple):
    """The n (query, class) pairs that become instances."""

    scores: Tensor
    queries: Tensor
    classes: Tensor

    def only(self, kept: Tensor | slice) -> TopPairs:
        return TopPairs(*(values[kept] for values in self))


class Detections(NamedTuple):
    scores: Tensor  # (n,)
    classes: Tensor  # (n,)
    boxes: Tensor  # (n, 4): x0, y0, x1, y1 in output pixels, not clipped
    masks: Tensor  # (n, H, W) boolean


@dataclass(frozen=True)
class Postprocessor:
    things: frozenset[int] | None = None  # in a panoptic model, the classes that have instances
    detections: int = 100
    score_by_mask: bool = True
    object_threshold: float = 0.25
    overlap_threshold: float = 0.8
    temperature: float | None = 0.06
    no_object_class: bool = False
    resize_scores: bool = False  # combine the classes first and resize them, not the masks

    def choose(self, logits: Tensor) -> TopPairs:
        """Keep the best (query, class) pairs of `logits` (Q, K)."""
        scores, pairs = logits.sigmoid().flatten().topk(min(self.detections, logits.numel()))
        top = TopPairs(scores, pairs // logits.shape[1], pairs % logits.shape[1])
        if self.things is None:
            return top
        return top.only(torch.isin(top.classes, pairs.new_tensor(sorted(self.things))))

    def instances(self, top: TopPairs, boxes: Tensor, masks: Masks) -> Detections:
        scores, queries, classes = top
        distinct, repeat = queries.unique(return_inverse=True)
        binary = boxes.new_empty(len(queries), *masks.output, dtype=torch.bool)
        area, confidence = boxes.new_zeros(2, len(distinct))
        for rows, band in masks.bands(distinct):
            inside = band.sign().clamp_(min=0)
            binary[:, rows] = inside.bool().index_select(0, repeat)
            area += inside.sum(dim=(1, 2))
            confidence += band.sigmoid_().mul_(inside).sum(dim=(1, 2))
        if self.score_by_mask:
            scores = scores * (confidence / (area + 1e-6))[repeat]

        height, width = (masks.output[i] * masks.padded[i] / masks.unpadded[i] for i in (0, 1))
        corners = to_corners(boxes[queries]) * boxes.new_tensor([width, height, width, height])
        return Detections(scores, classes, corners, binary)

    def panoptic(self, logits: Tensor, masks: Masks) -> tuple[Tensor, list[dict[str, Any]]]:
        """Return segment ids (H, W), with 0 for void, and a description of each segment."""
        assert self.things is not None
        queries = (logits.sigmoid().amax(dim=1) > self.object_threshold).nonzero()[:, 0]
        count = len(queries)
        if not count:
            return logits.new_zeros(masks.output, dtype=torch.int32), []
        weights, classes = self.class_weights(logits[queries]).max(dim=1)

        # `count` where the winner does not cover the pixel
        owner = queries.new_empty(masks.output, dtype=torch.int32)
        won, covered = queries.new_zeros(2, count)
        for rows, band in masks.bands(queries):
            inside = band.sigmoid_() >= 0.5
            winner = band.mul_(weights[:, None, None]).max(dim=0).indices
            won += winner.flatten().bincount(minlength=count)
            covered += inside.sum(dim=(1, 2))
            owner[rows] = torch.where(inside.gather(0, winner[None])[0], winner, count)
        painted = owner.flatten().bincount(minlength=count + 1)[:count]
        painted, won, covered = torch.stack([painted, won, covered]).cpu()  # MPS has no float64
        kept = (painted > 0) & (won.double() / covered >= self.overlap_threshold)

        segments: list[dict[str, Any]] = []
        ids, stuff_ids = [0] * (count + 1), dict[int, int]()
        for query, (keep, category) in enumerate(zip(kept.tolist(), classes.tolist(), strict=True)):
            if not keep:
                continue
            is_thing, new_id = category in self.things, len(segments) + 1
            ids[query] = new_id if is_thing else stuff_ids.setdefault(category, new_id)
            if ids[query] == new_id:
                segments.append({"id": new_id, "isthing": is_thing, "category_id": category})
        table = owner.new_tensor(ids)
        for band in owner.split(max(1, CPU_BAND_VALUES // owner.shape[1])):  # a photo may be huge
            band.copy_(table[band])
        return owner, segments

    def semantic(self, logits: Tensor, masks: Masks) -> Tensor:
        """Return class scores (K, H, W), channels last."""
        scores = logits.new_empty(*masks.output, logits.shape[1] - int(self.no_object_class))
        for rows, band in self.semantic_bands(logits, masks):
            scores[rows] = band
        return scores.permute(2, 0, 1)

    def labels(self, logits: Tensor, masks: Masks) -> Tensor:
        """Return each pixel's best class, (H, W), without ever holding all the scores."""
        labels = logits.new_empty(masks.output, dtype=torch.int16)
        for rows, band in self.semantic_bands(logits, masks):
            labels[rows] = band.argmax(dim=2)
        return labels

    def semantic_bands(self, logits: Tensor, masks: Masks) -> Iterator[tuple[slice, Tensor]]:
        """Yield rows of the output and the class scores there, (rows, W, K)."""
        if self.resize_scores and masks.output != masks.unpadded:
            unresized = self.semantic(logits, replace(masks, output=masks.unpadded))
            yield from resized_bands(unresized, masks.output)
            return
        layer = Dense(self.semantic_weights(logits).t().contiguous())
        for rows, band in masks.bands(slice(None)):
            yield rows, linear(band.sigmoid_().permute(1, 2, 0), layer)

    def semantic_weights(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)[:, :-1] if self.no_object_class else self.class_weights(logits)

    def class_weights(self, logits: Tensor) -> Tensor:
        if self.temperature is None:
            return logits.sigmoid()
        return (logits.sigmoid() / self.temperature).softmax(dim=1)


def instance_importance(logits: Tensor, masks: Masks) -> Tensor:
    """Give each place (h, w) the largest score / sqrt(area) among the masks that cover it."""
    scores = logits.sigmoid().amax(dim=1)
    scores = scores * (scores >= LOWEST_SCORE)
    covered = masks.logits(slice(None)) > 0  # (Q, h, w)
    areas = covered.sum(dim=(1, 2)).clamp(min=1)
    return (covered * (scores / areas.sqrt())[:, None, None]).amax(dim=0)
