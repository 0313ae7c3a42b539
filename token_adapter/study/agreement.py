"""How far a model's answers are from the unreduced ones, by their kind. Each scores 100 at best."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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

WORKING_THRESHOLD = 0.1  # transformers' own, for OWL-ViT
MOST_OBJECTS, CONFIDENT_MASK = 100, 0.8  # per image; by the IoU that SAM expects


class Judge(NamedTuple):
    metric: Metric
    max_drop: float  # docs/performance.md gives the true losses behind each default
    changes: Metric | None = None


def judge_of(model: nn.Module, given: Any, output: Any) -> Judge:
    """Tell the kind of answer from the unreduced `output` for the input `given`."""
    if isinstance(output, list) and isinstance(output[0], Mapping):  # Detectron2's
        if "prompts" in given:
            return _masks(lambda own: (own[0]["instances"].pred_masks, None))
        if "instances" in output[0]:
            return _detections(_instances, getattr(model, "usual_threshold", 0.5))
        if "sem_seg" in output[0]:
            return _pixels(lambda own: own[0]["sem_seg"].argmax(dim=0))
    named = output if isinstance(output, Mapping) else {}
    if {"logits", "pred_boxes"} <= {*named}:
        return _detections(_boxes, WORKING_THRESHOLD)
    if {"pred_masks", "iou_scores"} <= {*named}:
        return _masks(lambda own: ((own.pred_masks > 0).flatten(0, 2), own.iou_scores.flatten()))
    if "masks_queries_logits" in named:
        return _pixels(_query_classes)
    is_classifier = getattr(model, "num_classes", 0) or type(model).__module__.startswith(
        "torchvision"
    )
    for key in ("logits", "logits_per_image"):
        if key in named:
            return _classes(itemgetter(key), named[key].dim())
    if is_classifier and isinstance(output, Tensor):
        return _classes(same, output.dim())
    if not _floats(output):
        raise InputError(f"cannot judge a {type(output).__name__}: use token_adapter.study.tune")
    return Judge(mean_of("cosine of the embeddings", _cosine, _floats), 3.0)


def _detections(objects: Callable[[Any], Objects], threshold: float) -> Judge:
    def agreement(output: Any, truth: Objects) -> list[float]:
        found = objects(output)
        if not any(len(one.above(threshold / 2).classes) for one in (found, truth)):
            return []  # nothing was found, so nothing was checked
        return [100 * object_agreement(found, truth, _overlaps, with_scores=True)]

    metric = mean_of("agreement of the detections", agreement, objects)
    return Judge(metric, 11.0, object_changes(objects, threshold))


def _masks(masks: Callable[[Any], tuple[Tensor, Tensor | None]]) -> Judge:
    def iou(output: Any, truth: tuple[Tensor, Tensor | None]) -> Tensor:
        (found, _), (before, qualities) = masks(output), truth
        shared, either = (one.sum(dim=(1, 2)) for one in (found & before, found | before))
        values = 100 * (shared + 1e-6) / (either + 1e-6)
        return values if qualities is None else values[qualities >= CONFIDENT_MASK]

    return Judge(mean_of("IoU of the masks", iou, masks), 6.0)


def _pixels(classes: Callable[[Any], Tensor]) -> Judge:
    def share(output: Any, truth: Tensor) -> Tensor:
        return 100 * (classes(output) == truth).float().mean()

    return Judge(mean_of("share of pixels with the same class", share, classes), 1.0)


def _classes(logits: Callable[[Any], Tensor], dimensions: int) -> Judge:
    if dimensions == 4:
        return _pixels(lambda output: logits(output).argmax(dim=1))

    def chances(output: Any) -> Tensor:
        own = logits(output).float()  # a single logit means two classes
        return F.pad(own, (0, int(own.shape[-1] == 1))).softmax(dim=-1)

    def overlap(output: Any, truth: Tensor) -> Tensor:
        return 100 * chances(output).minimum(truth).sum(dim=-1)

    return Judge(mean_of("overlap of the class probabilities", overlap, chances), 4.0)


def _cosine(output: Any, truth: list[Tensor]) -> Tensor:
    """Return the lowest of any output's. The class token, a sequence's first, counts alone too."""
    pairs = list(zip(_floats(output), truth, strict=True))
    pairs += [(ours[:, 0], theirs[:, 0]) for ours, theirs in pairs if ours.dim() == 3]
    centred = ([one.flatten() - one.mean() for one in pair] for pair in pairs)
    return 100 * torch.stack([F.cosine_similarity(a, b, dim=0) for a, b in centred]).min()


def _floats(output: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return [leaf.float() for leaf in leaves if leaf.is_floating_point()]


def _boxes(output: Any) -> Objects:
    """Read the first image of one of transformers' detectors."""
    scores, classes = output["logits"][0].float().sigmoid().max(dim=1)
    scores, best = scores.topk(min(MOST_OBJECTS, len(scores)))
    centres, sizes = output["pred_boxes"][0][best].float().chunk(2, dim=1)
    return Objects(classes[best], torch.cat([centres - sizes / 2, centres + sizes / 2], 1), scores)


def _instances(output: Any) -> Objects:
    found = output[0]["instances"].to("cpu")
    masks = found.pred_masks[:, ::4, ::4].flatten(1) > 0 if found.has("pred_masks") else None
    return Objects(found.pred_classes, found.pred_boxes.tensor, found.scores, None, masks)


def _overlaps(first: Objects, second: Objects) -> Tensor:
    if first.masks is None:
        return box_overlaps(first, second)
    ours, theirs = (torch.as_tensor(one.masks).float() for one in (first, second))
    shared = ours @ theirs.t()
    return (shared + 1e-6) / (ours.sum(dim=1)[:, None] + theirs.sum(dim=1) - shared + 1e-6)


def _query_classes(output: Any) -> Tensor:
    chances = output.class_queries_logits.softmax(dim=2)[..., :-1]
    return torch.einsum("bqk,bqhw->bkhw", chances, output.masks_queries_logits.sigmoid()).argmax(1)
