"""MaskDINO in a ready ONNX file: `postprocess.py` again, without Python's loops and branches.

Shapes: Q queries, K classes, masks of h x w, and a photo of H x W. A band has r rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.d2.modeling.ready import Ready, best_first, in_pixels
from token_adapter.d2.modeling.tracing import in_bands, sides_of
from token_adapter.errors import InputError
from token_adapter.ops.sizes import at_most
from token_adapter.projects.maskdino.boxes import to_corners
from token_adapter.projects.maskdino.masks import Masks


class ReadyMaskDINO(Ready):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.post = model.postprocessor
        if self.post.resize_scores:
            raise InputError(
                "a semantic model needs MODEL.MaskDINO.TEST.SEM_SEG_POSTPROCESSING_BEFORE_INFERENCE"
                " True for --scope ready"
            )
        self.outputs = []
        if model.instance_on:
            self.outputs += ["scores", "classes", "boxes", "masks"]
        if model.panoptic_on:
            self.outputs += ["segment_ids", "segment_classes"]
        if model.semantic_on:
            self.outputs += ["labels"]

    def predict(self, image: Tensor, size: Any, threshold: Tensor) -> list[Tensor]:
        model, unpadded = self.model, (image.shape[1], image.shape[2])
        multiple = model.padded_multiple
        images = F.pad(image, (0, -unpadded[1] % multiple, 0, -unpadded[0] % multiple))[None]
        prediction, features = model.sem_seg_head(model.backbone(images))
        logits, boxes, embeddings = (values[0] for values in prediction)
        masks = Masks(embeddings, features[0], (images.shape[2], images.shape[3]), unpadded, size)
        results = []
        if model.instance_on:
            results += self._instances(logits, boxes, masks, threshold)
        if model.panoptic_on:
            results += self._panoptic(logits, masks)
        if model.semantic_on:
            weights = self.post.semantic_weights(logits).t()
            (labels,) = _in_bands(_semantic_band, masks, slice(None), weights)
            results.append(labels.flatten(0, 1)[: size[0]].int())
        return results

    def _instances(
        self, logits: Tensor, boxes: Tensor, masks: Masks, threshold: Tensor
    ) -> list[Tensor]:
        pairs, count = logits.sigmoid().flatten(), int(logits.shape[1])
        scores, pairs = pairs.topk(at_most(pairs.shape[0], self.post.detections))
        if self.post.things is not None:
            scores = scores.where(self._is_thing(pairs % count), -1)
        # A mask can only lower the score. The first is kept in any case: a loop needs something.
        is_candidate = (scores >= threshold) | (torch.arange(scores.shape[0]) == 0)
        scores, pairs = scores[is_candidate], pairs[is_candidate]
        inside, area, confidence = _in_bands(_instance_band, masks, pairs // count)
        if self.post.score_by_mask:
            share = confidence.sum(dim=0) / (area.sum(dim=0) + 1e-6)
            scores = scores.where(scores < 0, scores * share)
        order = best_first(scores, threshold)
        extent = sides_of(masks.output) * sides_of(masks.padded) / sides_of(masks.unpadded)
        corners = in_pixels(to_corners(boxes[pairs // count]), extent)
        inside = inside.transpose(0, 1).flatten(1, 2)[:, : masks.output[0]]
        return [scores[order], (pairs % count)[order], corners[order], inside[order]]

    def _panoptic(self, logits: Tensor, masks: Masks) -> list[Tensor]:
        best = logits.sigmoid().amax(dim=1)
        is_object = best > self.post.object_threshold
        queries = (is_object | (best == best.max())).nonzero()[:, 0]
        weights, classes = self.post.class_weights(logits[queries]).max(dim=1)
        owner, *counts = _in_bands(_panoptic_band, masks, queries, weights)
        won, covered, painted = (count.sum(dim=0).double() for count in counts)
        kept = is_object[queries] & (painted > 0) & (won / covered >= self.post.overlap_threshold)
        # Stuff of one class joins the first segment of that class.
        indices = torch.arange(queries.shape[0])
        same_stuff = (classes[:, None] == classes) & ~self._is_thing(classes)
        joins = (indices[:, None] == indices) | same_stuff
        first = (joins & kept).int().argmax(dim=1)
        leads = kept & (first == indices)
        ids = F.pad(leads.long().cumsum(dim=0)[first] * kept, (1, 0)).int()
        return [ids[owner.flatten(0, 1)[: masks.output[0]]], classes[leads]]

    def _is_thing(self, classes: Tensor) -> Tensor:
        return (classes[:, None] == torch.tensor(sorted(self.post.things))).any(dim=1)


def _in_bands(band: Any, masks: Masks, queries: Tensor | slice, *more: Tensor) -> Any:
    down, across = masks.resize_matrix(0), masks.resize_matrix(1).t()
    return in_bands(band, down, masks.logits(queries), across, *more)


def _instance_band(down: Tensor, logits: Tensor, across: Tensor) -> tuple[Tensor, ...]:
    """Return the masks (n, r, W), their areas, and their summed probabilities."""
    band = down @ logits @ across
    inside = band > 0
    return inside, inside.float().sum(dim=(1, 2)), (band.sigmoid() * inside).sum(dim=(1, 2))


def _panoptic_band(
    down: Tensor, logits: Tensor, across: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    """Return each pixel's query, from 1, and the pixels that each wins, covers, and does both."""
    probabilities, is_row = (down @ logits @ across).sigmoid(), down.sum(dim=1, keepdim=True) > 0
    winner = (probabilities * weights[:, None, None]).argmax(dim=0)
    wins = (winner == torch.arange(weights.shape[0])[:, None, None]) & is_row
    inside = (probabilities >= 0.5) & is_row
    counts = (mask.float().sum(dim=(1, 2)) for mask in (wins, inside, wins & inside))
    return (winner + 1) * inside.gather(0, winner[None])[0], *counts


def _semantic_band(down: Tensor, logits: Tensor, across: Tensor, weights: Tensor) -> tuple[Tensor]:
    probabilities = (down @ logits @ across).sigmoid()
    return ((weights @ probabilities.flatten(1)).argmax(dim=0).view_as(probabilities[0]),)
