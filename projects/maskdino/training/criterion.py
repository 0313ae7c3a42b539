"""All of MaskDINO's losses for one batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from token_adapter.ops.backend import without_autocast
from token_adapter.projects.maskdino.boxes import generalised_iou
from token_adapter.projects.maskdino.decoder import Decoder, Prediction
from token_adapter.projects.maskdino.pixel_decoder import Encoded
from token_adapter.projects.maskdino.training.denoising import NoisyQueries, make_noisy_queries
from token_adapter.projects.maskdino.training.losses import (
    Pairs,
    PointSampling,
    Target,
    Weights,
    assign,
    focal_terms,
    mask_losses,
    matching_cost,
    sample_points,
)

DENOISING_MODES = ("no", "standard", "seg")  # off; classes and boxes; masks too


@dataclass(frozen=True)
class Recipe:
    weights: Weights = field(default_factory=Weights)
    costs: Weights = field(default_factory=Weights)
    points: PointSampling = field(default_factory=PointSampling)
    box_loss: bool = True  # denoising has one regardless
    deep_supervision: bool = True
    supervise_first_queries: bool = True
    denoising: str = "seg"
    denoising_queries: int = 100
    denoising_noise: float = 0.4


class Criterion(nn.Module):
    empty_weight: Tensor

    def __init__(self, classes: int, recipe: Recipe, no_object_weight: float = 0.1) -> None:
        super().__init__()
        self.recipe = recipe
        # Only a model with a class for no object reads it, but official checkpoints all have it.
        self.register_buffer("empty_weight", torch.tensor([1.0] * classes + [no_object_weight]))

    def forward(
        self, decoder: Decoder, encoded: Encoded, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        """Return weighted losses under the official names, such as `loss_dice_dn_3`."""
        recipe, noisy = self.recipe, None
        longest = max(len(target.classes) for target in targets)
        if recipe.denoising != "no" and 0 < longest <= recipe.denoising_queries:
            noisy = make_noisy_queries(
                targets, decoder.label_enc, recipe.denoising_queries, recipe.denoising_noise
            )
        layers, proposed = self._predict(decoder, encoded, noisy)
        first = 0 if noisy is None else noisy.boxes.shape[1]

        losses = {}
        with without_autocast(encoded.memory):
            batch = Batch(targets, encoded.mask_features.float(), recipe, self.empty_weight)
            for suffix, prediction in layers.items():
                ordinary = _queries(prediction, slice(first, None))
                losses[suffix] = batch.losses(ordinary, batch.match(ordinary))
                if recipe.denoising != "no" and (proposed is not None or suffix != "_0"):
                    denoised = _queries(prediction, slice(first))
                    losses[f"_dn{suffix}"] = self._denoising_losses(batch, denoised, noisy, decoder)
            if proposed is not None:
                proposed = _queries(proposed, slice(None))
                losses["_interm"] = batch.losses(proposed, batch.match(proposed))
        return {
            f"loss_{term}{suffix}": getattr(recipe.weights, term) * value
            for suffix, terms in losses.items()
            for term, value in terms.items()
            if recipe.box_loss or suffix.startswith("_dn") or term not in ("bbox", "giou")
        }

    def _denoising_losses(
        self, batch: Batch, prediction: Prediction, noisy: NoisyQueries | None, decoder: Decoder
    ) -> dict[str, Tensor]:
        with_masks = self.recipe.denoising == "seg"
        if noisy is not None:
            return batch.losses(prediction, noisy.pairs, noisy.groups, with_masks)
        # Other processes may denoise in this step, and all must agree on losses and gradients.
        terms = ["ce", "bbox", "giou", "mask", "dice"] if with_masks else ["ce", "bbox", "giou"]
        return dict.fromkeys(terms, 0 * decoder.label_enc.weight.sum())

    def _predict(
        self, decoder: Decoder, encoded: Encoded, noisy: NoisyQueries | None
    ) -> tuple[dict[str, Prediction], Prediction | None]:
        """Return the supervised layers' predictions by loss suffix, and the encoder's."""
        proposals, proposed, visible = decoder.propose(encoded), None, None
        if proposals is not None:
            proposed = decoder.describe(proposals.content, decoder.proposal_boxes(proposals))
        content, boxes = decoder.first_queries(encoded, proposals)
        if noisy is not None:
            visible = noisy.visibility(boxes.shape[1])
            content = torch.cat([noisy.content, content], dim=1)
            boxes = torch.cat([noisy.boxes, boxes], dim=1)
        *earlier, last = decoder.refine(content, boxes, encoded, visible)
        auxiliary = []
        if self.recipe.deep_supervision:
            if self.recipe.supervise_first_queries:
                auxiliary.append(decoder.describe(content, boxes))
            auxiliary += [decoder.predict(*state) for state in earlier]
        layers = {f"_{index}": prediction for index, prediction in enumerate(auxiliary)}
        return {"": decoder.predict(*last), **layers}, proposed


class Batch:
    """The targets and mask features (B, h, w, M) that every layer is scored against."""

    def __init__(
        self, targets: Sequence[Target], features: Tensor, recipe: Recipe, class_weights: Tensor
    ) -> None:
        self.class_weights = class_weights  # of K classes, and then of no object
        self.targets, self.features, self.recipe = targets, features, recipe
        count = features.new_tensor(sum(len(target.classes) for target in targets))
        if distributed.is_initialized():
            distributed.all_reduce(count)
            count /= distributed.get_world_size()
        self.count = count.clamp(min=1)
        self.labels = [target.masks.float() for target in targets]
        # Masks are linear in the features, so matching reads those at its points just once.
        points = torch.rand(len(targets), recipe.points.count, 2, device=count.device)
        self.point_features = sample_points(features.detach().permute(0, 3, 1, 2), points)
        self.point_labels = [
            sample_points(labels[None], image_points[None])[0]
            for labels, image_points in zip(self.labels, points, strict=True)
        ]

    @torch.no_grad()
    def match(self, prediction: Prediction) -> list[Pairs]:
        masks = prediction.mask_embeddings @ self.point_features
        images = zip(
            prediction.logits, prediction.boxes, masks, self.targets, self.point_labels, strict=True
        )
        return [assign(matching_cost(*image, self.recipe.costs)) for image in images]

    def losses(
        self, prediction: Prediction, pairs: list[Pairs], copies: int = 1, with_masks: bool = True
    ) -> dict[str, Tensor]:
        """Return each term per target, where each target is paired `copies` times."""
        images = torch.cat([torch.full_like(pair.queries, i) for i, pair in enumerate(pairs)])
        queries = torch.cat([pair.queries for pair in pairs])
        matched = [
            (target.classes[pair.targets], target.boxes[pair.targets], target.has_box[pair.targets])
            for target, pair in zip(self.targets, pairs, strict=True)
        ]
        classes, boxes, has_box = map(torch.cat, zip(*matched, strict=True))
        is_positive = torch.zeros_like(prediction.logits, dtype=torch.bool)
        is_positive[images, queries, classes] = True
        predicted = prediction.boxes[images, queries]
        terms = {
            "ce": torch.where(is_positive, *focal_terms(prediction.logits)),
            "bbox": (predicted - boxes).abs().sum(dim=1) * has_box,
            "giou": (1 - generalised_iou(predicted, boxes)) * has_box,
        }
        if with_masks:
            terms["mask"], terms["dice"] = mask_losses(*self._at_points(prediction, pairs))
        losses = {name: values.sum() / (self.count * copies) for name, values in terms.items()}
        if len(self.class_weights) == is_positive.shape[2]:
            # The semantic recipe has a softmax, whose last class is no object.
            labels = classes.new_full(is_positive.shape[:2], len(self.class_weights) - 1)
            labels[images, queries] = classes
            losses["ce"] = F.cross_entropy(prediction.logits.mT, labels, self.class_weights)
        return losses

    def _at_points(self, prediction: Prediction, pairs: list[Pairs]) -> tuple[Tensor, Tensor]:
        """Return the logits and labels of all paired masks at sampled points, each (n, P)."""
        logits, labels = [], []
        for image, pair in enumerate(pairs):
            features = self.features[image]
            masks = prediction.mask_embeddings[image, pair.queries] @ features.flatten(0, 1).t()
            masks = masks.view(-1, 1, *features.shape[:2])
            points = self.recipe.points.choose(masks)
            logits.append(sample_points(masks, points)[:, 0])
            labels.append(sample_points(self.labels[image][pair.targets, None], points)[:, 0])
        return torch.cat(logits), torch.cat(labels)


def _queries(prediction: Prediction, chosen: slice) -> Prediction:
    return Prediction(*(values[:, chosen].float() for values in prediction))
