"""From one image's raw outputs to instances, a panoptic map and semantic scores.

Shapes: Q queries, K classes, and an output of H x W. Nothing here reads a value back from a device.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from token_adapter.metrics.pq import Segments
from token_adapter.metrics.runs import relabelled, value_counts
from token_adapter.ops.bands import resized_bands
from token_adapter.ops.linear import Dense, linear
from token_adapter.ops.transfer import candidates, is_host, pack_bits, to_device
from token_adapter.projects.maskdino.boxes import to_corners
from token_adapter.projects.maskdino.masks import Masks

LOWEST_SCORE = 0.1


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

    def instances(
        self, logits: Tensor, boxes: Tensor, masks: Masks, threshold: float = 0.0
    ) -> dict[str, Tensor]:
        """Make the best (query, class) pairs of `logits` (Q, K) what `Result.from_tensors` reads.

        The boxes are corners in the output's pixels, and are not clipped.
        """
        scores, pairs = logits.sigmoid().flatten().topk(min(self.detections, logits.numel()))
        kept = scores >= threshold  # a mask can only lower the score
        if self.things is not None:
            is_thing = torch.tensor([index in self.things for index in range(logits.shape[1])])
            kept &= to_device(is_thing, logits.device)[pairs % logits.shape[1]]
        chosen = candidates(kept)
        scores, pairs, kept = scores[chosen], pairs[chosen], kept[chosen]
        queries, classes = pairs // logits.shape[1], pairs % logits.shape[1]
        bits, confidences = _binary_masks(masks, queries)
        if self.score_by_mask:
            scores = scores * confidences
        height, width = (masks.output[i] * masks.padded[i] / masks.unpadded[i] for i in (0, 1))
        sides = to_device(torch.tensor([width, height, width, height]), boxes.device)
        return {
            "scores": scores,
            "classes": classes,
            "boxes": to_corners(boxes[queries]) * sides,
            "masks": bits,
            "kept": kept & (scores >= threshold),
        }

    def winners(self, logits: Tensor, masks: Masks) -> dict[str, Tensor]:
        """Let the n confident queries compete for each pixel. `segments` reads the outcome.

        `winners` (H, W) is the winner's number, plus n where its own mask does not cover the pixel.
        `covered` (n,) is the area of each query's mask, and 0 for one that did not compete.
        """
        competes = logits.sigmoid().amax(dim=1) > self.object_threshold
        queries = candidates(competes)
        competes, count = competes[queries], len(queries)
        weights, classes = self.class_weights(logits[queries]).max(dim=1)
        handicaps = torch.where(competes, 0.0, -2.0)[:, None, None]
        winners = queries.new_zeros(masks.output, dtype=torch.int16)
        covered = queries.new_zeros(count)
        for rows, band in masks.bands(queries) if count else ():
            inside = band.sigmoid_() >= 0.5
            covered += inside.sum(dim=(1, 2))
            winner = torch.addcmul(handicaps, band, weights[:, None, None], out=band).max(0).indices
            winners[rows] = torch.where(inside.gather(0, winner[None])[0], winner, winner + count)
        return {"winners": winners, "covered": covered * competes, "winner_classes": classes}

    def segments(self, tensors: Mapping[str, Tensor]) -> Segments:
        """On the host, keep each query that won enough of its mask. Stuff is merged by class."""
        assert self.things is not None
        covered, classes = tensors["covered"].tolist(), tensors["winner_classes"].tolist()
        pixels = Counter(dict(zip(*value_counts(tensors["winners"]), strict=True)))
        segment_classes, segment_ids, stuff_ids = dict[int, int](), {}, dict[int, int]()
        for query, (area, category) in enumerate(zip(covered, classes, strict=True)):
            won = pixels[query] + pixels[query + len(covered)]
            if area and pixels[query] and won / area >= self.overlap_threshold:
                segment = len(segment_classes) + 1
                if category not in self.things:
                    segment = stuff_ids.setdefault(category, segment)
                segment_ids[query], segment_classes[segment] = segment, category
        ids = relabelled(tensors["winners"], segment_ids, 0)
        return Segments(torch.from_numpy(ids), segment_classes)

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


def _binary_masks(masks: Masks, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the masks as bits (n, H, ceil(W / 8)), and the mean probability inside each, (n,)."""
    distinct, repeat = queries, torch.arange(len(queries), device=queries.device)
    if is_host(queries.device):  # a query is often chosen with several classes
        distinct, repeat = queries.unique(return_inverse=True)
    height, width = masks.output
    bits = queries.new_empty(len(queries), height, -(-width // 8), dtype=torch.uint8)
    area, confidence = masks.embeddings.new_zeros(2, len(distinct))
    for rows, band in masks.bands(distinct) if len(queries) else ():
        inside = band.sign().clamp_(min=0)
        bits[:, rows] = pack_bits(inside.bool())[repeat]
        area += inside.sum(dim=(1, 2))
        confidence += band.sigmoid_().mul_(inside).sum(dim=(1, 2))
    return bits, (confidence / (area + 1e-6))[repeat]


def instance_importance(logits: Tensor, masks: Masks) -> Tensor:
    """Give each cell (h, w) the largest score / sqrt(area) among the masks that cover it."""
    scores = logits.sigmoid().amax(dim=1)
    scores = scores * (scores >= LOWEST_SCORE)
    covered = masks.logits(slice(None)) > 0  # (Q, h, w)
    areas = covered.sum(dim=(1, 2)).clamp(min=1)
    return (covered * (scores / areas.sqrt())[:, None, None]).amax(dim=0)
