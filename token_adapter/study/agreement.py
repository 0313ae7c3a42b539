"""How far a model's answers are from the unreduced ones, by their kind. Each scores 100 at best."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from token_adapter.errors import InputError
from token_adapter.metrics.ap import Objects, box_overlaps
from token_adapter.metrics.changes import object_agreement, object_changes
from token_adapter.metrics.metric import Metric, mean_of, same
from token_adapter.patch.detectors import class_heads

# The scores from which transformers' own post-processing keeps an object.
OWL_THRESHOLD, DETECTOR_THRESHOLD, SEGMENTER_THRESHOLD = 0.1, 0.25, 0.5
MOST_OBJECTS, CONFIDENT_MASK = 100, 0.8  # per image; by the IoU that SAM expects
DETECTIONS_DROP, PIXELS_DROP = 11.0, 1.0
FULL_STOP = 1012  # BERT's token, which ends each of Grounding DINO's phrases
MASK_STRIDE = 4  # of a segmenter's logits


class Judge(NamedTuple):
    metric: Metric
    max_drop: float  # the default
    changes: Metric | None = None


def judge_of(model: nn.Module, given: Any, output: Any) -> Judge:
    """Tell the kind of answer from the unreduced `output` for the input `given`."""
    if isinstance(output, list) and isinstance(output[0], Mapping):  # Detectron2's
        if "prompts" in given:
            return _masks(lambda result: (result[0]["instances"].pred_masks, None))
        if "instances" in output[0]:
            return _detections(_instances, getattr(model, "usual_threshold", 0.5))
        if "sem_seg" in output[0]:
            return _pixels(lambda result: result[0]["sem_seg"].argmax(dim=0))
    named = output if isinstance(output, Mapping) else {}
    if {"logits", "pred_boxes"} <= {*named}:
        threshold = OWL_THRESHOLD if class_heads(model) else DETECTOR_THRESHOLD
        labels = getattr(getattr(model, "config", None), "num_labels", 0)
        has_no_object = "text_embeds" not in named and named["logits"].shape[-1] == labels + 1
        return _detections(partial(_boxes, has_no_object=has_no_object), threshold)
    if {"pred_masks", "iou_scores"} <= {*named}:
        return _masks(lambda sam: ((sam.pred_masks > 0).flatten(0, 2), sam.iou_scores))
    if "masks_queries_logits" in named:
        metric = _metric("agreement of the pixels and the instances", _queries, _query_agreement)
        return Judge(metric, PIXELS_DROP, object_changes(_query_instances, SEGMENTER_THRESHOLD))
    is_classifier = getattr(model, "num_classes", 0) or "torchvision" in type(model).__module__
    keys = [key for key in ("logits", "logits_per_image") if key in named]
    if keys or (is_classifier and isinstance(output, Tensor)):
        logits = itemgetter(keys[0]) if keys else same
        if logits(output).dim() == 4:
            return _pixels(lambda result: logits(result).argmax(dim=1))
        return Judge(
            _metric(
                "overlap of the class probabilities",
                lambda result: _probabilities(logits(result)),
                _overlap,
            ),
            4.0,
        )
    if not _floats(output):
        raise InputError(f"cannot judge a {type(output).__name__}: use token_adapter.study.tune")
    return Judge(_metric("cosine of the embeddings", _floats, _cosine), 3.0)


def _metric(name: str, read: Callable[[Any], Any], compare: Callable[[Any, Any], Any]) -> Metric:
    return mean_of(name, lambda output, truth: compare(read(output), truth), read)


def _detections(objects: Callable[[Any], Objects], threshold: float) -> Judge:
    compare = partial(_object_agreement, threshold=threshold)
    metric = _metric("agreement of the detections", objects, compare)
    return Judge(metric, DETECTIONS_DROP, object_changes(objects, threshold))


def _masks(masks: Callable[[Any], tuple[Tensor, Tensor | None]]) -> Judge:
    return Judge(_metric("IoU of the masks", masks, _mask_ious), 6.0)


def _pixels(classes: Callable[[Any], Tensor]) -> Judge:
    return Judge(_metric("share of pixels with the same class", classes, _same_pixels), PIXELS_DROP)


def _object_agreement(after: Objects, before: Objects, threshold: float) -> list[float]:
    if not any(len(side.above(threshold / 2).classes) for side in (after, before)):
        return []  # nothing was found, so nothing was checked
    return [100 * object_agreement(after, before, _overlaps, with_scores=True)]


def _mask_ious(output: tuple[Tensor, Any], truth: tuple[Tensor, Tensor | None]) -> Tensor:
    (after, _), (before, qualities) = output, truth
    shared, either = (after & before).sum(dim=(1, 2)), (after | before).sum(dim=(1, 2))
    ious = 100 * (shared + 1e-6) / (either + 1e-6)
    return ious if qualities is None else ious[qualities.flatten() >= CONFIDENT_MASK]


def _same_pixels(after: Tensor, before: Tensor) -> float:
    return 100 * float((after == before).float().mean())


def _query_agreement(after: tuple[Tensor, Objects], before: tuple[Tensor, Objects]) -> float:
    """Small objects can vanish while nearly all pixels keep their class, so the worse loss counts.

    That of the instances is brought to the pixels' scale, by the ratio of their usual bounds.
    """
    instances = _object_agreement(after[1], before[1], SEGMENTER_THRESHOLD)
    scaled = [100 - (100 - score) * PIXELS_DROP / DETECTIONS_DROP for score in instances]
    return min([_same_pixels(after[0], before[0]), *scaled])


def _overlap(after: Tensor, before: Tensor) -> Tensor:
    return 100 * after.minimum(before).sum(dim=-1)


def _cosine(after: list[Tensor], before: list[Tensor]) -> Tensor:
    """Return the lowest of any output's. The class token, a sequence's first, counts alone too."""
    pairs = list(zip(after, before, strict=True))
    pairs += [(first[:, 0], second[:, 0]) for first, second in pairs if first.dim() == 3]
    centred = ([values.flatten() - values.mean() for values in pair] for pair in pairs)
    return 100 * torch.stack([F.cosine_similarity(a, b, dim=0) for a, b in centred]).min()


def _probabilities(logits: Tensor) -> Tensor:
    """A single logit means two classes."""
    return F.pad(logits.float(), (0, int(logits.shape[-1] == 1))).softmax(dim=-1)


def _floats(output: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return [leaf.float() for leaf in leaves if leaf.is_floating_point()]


def _boxes(output: Any, has_no_object: bool) -> Objects:
    """Read the first image of one of transformers' detectors."""
    logits = output["logits"][0].float()
    scores, classes = (logits.softmax(dim=1)[:, :-1] if has_no_object else logits.sigmoid()).max(1)
    if "input_ids" in output:  # Grounding DINO scores tokens, and a phrase may have several
        classes = (output["input_ids"][0] == FULL_STOP).cumsum(dim=0)[classes]
    scores, best = scores.topk(min(MOST_OBJECTS, len(scores)))
    centres, sizes = output["pred_boxes"][0][best].float().chunk(2, dim=1)
    return Objects(classes[best], torch.cat([centres - sizes / 2, centres + sizes / 2], 1), scores)


def _instances(output: Any) -> Objects:
    instances = output[0]["instances"].to("cpu")
    masks = (
        instances.pred_masks[:, ::4, ::4].flatten(1) > 0 if instances.has("pred_masks") else None
    )
    return Objects(
        instances.pred_classes, instances.pred_boxes.tensor, instances.scores, None, masks
    )


def _query_instances(output: Any) -> Objects:
    """Read the first image of a segmenter with queries. A score is the class's times the mask's."""
    scores, classes = output.class_queries_logits[0].float().softmax(dim=1)[:, :-1].max(dim=1)
    scores, best = scores.topk(min(MOST_OBJECTS, len(scores)))
    logits = output.masks_queries_logits[0, best].float()
    masks: Any = logits > 0
    scores = (
        scores * (logits.sigmoid() * masks).sum(dim=(1, 2)) / masks.sum(dim=(1, 2)).clamp(min=1)
    )
    lines = masks.any(dim=1).byte(), masks.any(dim=2).byte()  # the columns and rows that are used
    starts = [line.argmax(dim=1) for line in lines]
    ends = [line.shape[1] - line.flip(1).argmax(dim=1) for line in lines]
    boxes = MASK_STRIDE * torch.stack(starts + ends, dim=1).float()
    return Objects(classes[best].cpu(), boxes.cpu(), scores.cpu(), None, masks.flatten(1).cpu())


def _overlaps(first: Objects, second: Objects) -> Tensor:
    if first.masks is None:
        return box_overlaps(first, second)
    rows, columns = (torch.as_tensor(objects.masks).float() for objects in (first, second))
    shared = rows @ columns.t()
    return (shared + 1e-6) / (rows.sum(dim=1)[:, None] + columns.sum(dim=1) - shared + 1e-6)


def _queries(output: Any) -> tuple[Tensor, Objects]:
    """Return a segmenter's map of classes, and its instances."""
    chances = output.class_queries_logits.softmax(dim=2)[..., :-1]
    scores = torch.einsum("bqk,bqhw->bkhw", chances, output.masks_queries_logits.sigmoid())
    return scores.argmax(dim=1), _query_instances(output)
