"""How far a model's answers are from the unreduced ones, by their kind. Each scores 100 at best."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
from token_adapter.metrics.metric import Metric, Tally, mean_of, same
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
        return _masks(
            lambda result: ((result.pred_masks > 0).flatten(0, 2), result.iou_scores.flatten())
        )
    if "masks_queries_logits" in named:
        return _pixels_and_instances()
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
        detected = objects(output)
        if not any(len(side.above(threshold / 2).classes) for side in (detected, truth)):
            return []  # nothing was found, so nothing was checked
        return [100 * object_agreement(detected, truth, _overlaps, with_scores=True)]

    metric = mean_of("agreement of the detections", agreement, objects)
    return Judge(metric, DETECTIONS_DROP, object_changes(objects, threshold))


def _masks(masks: Callable[[Any], tuple[Tensor, Tensor | None]]) -> Judge:
    def iou(output: Any, truth: tuple[Tensor, Tensor | None]) -> Tensor:
        (after, _), (before, qualities) = masks(output), truth
        shared, either = (after & before).sum(dim=(1, 2)), (after | before).sum(dim=(1, 2))
        values = 100 * (shared + 1e-6) / (either + 1e-6)
        return values if qualities is None else values[qualities >= CONFIDENT_MASK]

    return Judge(mean_of("IoU of the masks", iou, masks), 6.0)


def _pixels(classes: Callable[[Any], Tensor]) -> Judge:
    def share(output: Any, truth: Tensor) -> Tensor:
        return 100 * (classes(output) == truth).float().mean()

    return Judge(mean_of("share of pixels with the same class", share, classes), PIXELS_DROP)


def _pixels_and_instances() -> Judge:
    """Small objects can vanish while nearly all pixels keep their class, so the worse loss counts.

    That of the instances is brought to the pixels' scale, by the ratio of their usual bounds.
    """
    pixels = _pixels(_query_classes).metric
    instances, _, changes = _detections(_query_instances, SEGMENTER_THRESHOLD)

    def as_truth(output: Any) -> tuple[Tensor, Objects]:
        return pixels.as_truth(output), instances.as_truth(output)

    def match(output: Any, truth: tuple[Tensor, Objects]) -> Tally:
        return *pixels.match(output, truth[0]), *instances.match(output, truth[1])

    def score(tallies: Sequence[Tally], counts: Tensor) -> Tensor:
        half = len(tallies[0]) // 2
        loss = 100 - instances.score([tally[half:] for tally in tallies], counts)  # NaN if none
        share = pixels.score([tally[:half] for tally in tallies], counts)
        return share.fmin(100 - loss * PIXELS_DROP / DETECTIONS_DROP)

    metric = Metric("agreement of the pixels and the instances", match, score, as_truth)
    return Judge(metric, PIXELS_DROP, changes)


def _classes(logits: Callable[[Any], Tensor], dimensions: int) -> Judge:
    if dimensions == 4:
        return _pixels(lambda output: logits(output).argmax(dim=1))

    def chances(output: Any) -> Tensor:
        values = logits(output).float()  # a single logit means two classes
        return F.pad(values, (0, int(values.shape[-1] == 1))).softmax(dim=-1)

    def overlap(output: Any, truth: Tensor) -> Tensor:
        return 100 * chances(output).minimum(truth).sum(dim=-1)

    return Judge(mean_of("overlap of the class probabilities", overlap, chances), 4.0)


def _cosine(output: Any, truth: list[Tensor]) -> Tensor:
    """Return the lowest of any output's. The class token, a sequence's first, counts alone too."""
    pairs = list(zip(_floats(output), truth, strict=True))
    pairs += [(after[:, 0], before[:, 0]) for after, before in pairs if after.dim() == 3]
    centred = ([values.flatten() - values.mean() for values in pair] for pair in pairs)
    return 100 * torch.stack([F.cosine_similarity(a, b, dim=0) for a, b in centred]).min()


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


def _query_classes(output: Any) -> Tensor:
    chances = output.class_queries_logits.softmax(dim=2)[..., :-1]
    return torch.einsum("bqk,bqhw->bkhw", chances, output.masks_queries_logits.sigmoid()).argmax(1)
