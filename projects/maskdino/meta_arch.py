"""MaskDINO as a Detectron2 meta-architecture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.structures import BitMasks, Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.meta_arch import Found, MetaArch
from token_adapter.d2.modeling.ready import Ready
from token_adapter.projects.maskdino.boxes import from_corners
from token_adapter.projects.maskdino.export import ReadyMaskDINO
from token_adapter.projects.maskdino.from_config import (
    build_head,
    build_postprocessor,
    build_recipe,
    thing_classes,
)
from token_adapter.projects.maskdino.masks import Masks
from token_adapter.projects.maskdino.network import Network
from token_adapter.projects.maskdino.postprocess import TopPairs, instance_importance
from token_adapter.projects.maskdino.training.criterion import Criterion
from token_adapter.projects.maskdino.training.losses import Target

MASK_PIXELS_AT_ONCE = 2**28
# Registries refuse duplicates, so ours have names that can live beside the original package's.
_BACKBONES = {
    "D2SwinTransformer": "TokenAdapterSwin",
    "build_resnet_backbone": "TokenAdapterResNet",
}


@META_ARCH_REGISTRY.register()
class TokenAdapterMaskDINO(MetaArch):
    """Takes and returns Detectron2's usual formats. Instance masks are boolean."""

    runs_batches = True

    def build(self, cfg: CfgNode) -> None:
        dino = cfg.MODEL.MaskDINO
        self.backbone = build_backbone(cfg)
        self.postprocessor = build_postprocessor(cfg)
        shapes = self.backbone.output_shape()
        self.sem_seg_head = build_head(cfg, shapes)
        self.criterion = Criterion(
            cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, build_recipe(cfg), dino.NO_OBJECT_WEIGHT
        )
        self.boxed_classes = thing_classes(cfg) if dino.PANO_BOX_LOSS else None
        self.freeze_at = cfg.MODEL.BACKBONE.FREEZE_AT
        for module in self._frozen():
            module.requires_grad_(False)
        if self.freeze_at:  # an absolute position embedding goes with the stem
            for parameter in self.backbone.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.instance_on = dino.TEST.INSTANCE_ON
        self.panoptic_on = dino.TEST.PANOPTIC_ON
        self.semantic_on = dino.TEST.SEMANTIC_ON
        self.size_divisibility = dino.SIZE_DIVISIBILITY
        self.has_unused_weights = dino.DN == "no"

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        switches = cfg.MODEL.MaskDINO.TEST
        return [
            one for one in ("instance", "panoptic", "semantic") if switches[f"{one.upper()}_ON"]
        ]

    @classmethod
    def benchmarked(cls, cfg: CfgNode) -> tuple[str, int]:
        return "backbone", 1152

    @classmethod
    def adopt_config(cls, cfg: CfgNode) -> None:
        if cfg.MODEL.META_ARCHITECTURE in ("MaskDINO", cls.__name__):
            backbone = cfg.MODEL.BACKBONE
            cfg.MODEL.META_ARCHITECTURE = cls.__name__
            backbone.NAME = _BACKBONES.get(backbone.NAME, backbone.NAME)

    @classmethod
    def trained_keys(cls, cfg: CfgNode) -> list[str]:
        is_swin = cfg.MODEL.BACKBONE.NAME == "TokenAdapterSwin"
        keys = ["SWIN.QK_SCALE" if is_swin else "RESNETS.STRIDE_IN_1X1"]
        keys += [
            "SEM_SEG_HEAD.FEATURE_ORDER",
            "SEM_SEG_HEAD.DEFORMABLE_TRANSFORMER_ENCODER_IN_FEATURES",
        ]
        keys += ["MaskDINO.NUM_OBJECT_QUERIES", "MaskDINO.NHEADS", "MaskDINO.INITIALIZE_BOX_TYPE"]
        return [f"MODEL.{key}" for key in keys]

    @classmethod
    def check_training(cls, cfg: CfgNode) -> None:
        require_choice(cfg, "MODEL.MaskDINO.SEMANTIC_CE_LOSS", [False])
        require_choice(cfg, "MODEL.MaskDINO.BOX_LOSS", [True])
        require_choice(cfg, "MODEL.SWIN.DROP_RATE", [0])
        require_choice(cfg, "MODEL.SWIN.ATTN_DROP_RATE", [0])

    def low_precision_parts(self, precision: str) -> list[nn.Module]:
        return self.network().low_precision_parts(precision)

    def ready(self) -> Ready:
        return ReadyMaskDINO(self)

    def train(self, mode: bool = True) -> TokenAdapterMaskDINO:
        super().train(mode)
        for module in self._frozen():
            module.eval()
        return self

    def _frozen(self) -> list[nn.Module]:
        parts = self.backbone.parts()[: self.freeze_at] if self.freeze_at else []
        return [module for part in parts for module in part]

    def _losses(self, batched_inputs: list[dict[str, Any]], images: Tensor) -> dict[str, Tensor]:
        if "features" in batched_inputs[0]:  # from the feature cache, channels last
            stored = default_collate([item["features"] for item in batched_inputs])
            features = {k: v.to(self.device).float().permute(0, 3, 1, 2) for k, v in stored.items()}
        else:
            trains = any(parameter.requires_grad for parameter in self.backbone.parameters())
            with torch.set_grad_enabled(trains and torch.is_grad_enabled()):
                features = self.backbone(images)
        targets = [self._target(item["instances"], images) for item in batched_inputs]
        head = self.sem_seg_head
        return self.criterion(head.predictor, head.pixel_decoder(features), targets)

    def _target(self, instances: Instances, images: Tensor) -> Target:
        instances, (height, width) = instances.to(self.device), images.shape[2:]
        classes, corners = instances.gt_classes, instances.gt_boxes.tensor
        masks = instances.gt_masks
        masks = masks.tensor if isinstance(masks, BitMasks) else masks
        has_box = torch.ones_like(classes, dtype=torch.bool)
        if self.boxed_classes is not None:
            has_box = torch.isin(classes, classes.new_tensor(sorted(self.boxed_classes)))
        return Target(
            classes,
            from_corners(corners / corners.new_tensor([width, height, width, height])),
            F.pad(masks, (0, width - masks.shape[2], 0, height - masks.shape[1])),
            has_box,
        )

    def network(self) -> Network:
        return Network(self.backbone, self.sem_seg_head)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        return list(self.backbone(images).values())[-2:]

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """Return one result per image or, in training, the losses."""
        if self.training:
            return self._losses(batched_inputs, self.preprocess(batched_inputs).tensor)
        with torch.no_grad():
            return [self._result(*raw) for raw in self._raw_outputs(batched_inputs)]

    @torch.no_grad()
    def start(self, batch: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        return (self._result(*raw, as_labels=True) for raw in self._raw_outputs(batch))

    def find(self, item: dict[str, Any], threshold: float) -> Found:
        return self.find_all([item], threshold)[0]

    @torch.no_grad()
    def find_all(self, batch: list[dict[str, Any]], threshold: float) -> list[Found]:
        post = self.postprocessor
        return [
            Found(
                self._instances_above(threshold, logits, boxes, masks)
                if self.instance_on
                else None,
                post.panoptic(logits, masks) if self.panoptic_on else None,
                post.labels(logits, masks) if self.semantic_on else None,
            )
            for logits, boxes, masks in self._raw_outputs(batch)
        ]

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        ((logits, _, masks),) = self._raw_outputs([item])
        classes = logits.shape[1] - self.postprocessor.no_object_class
        return instance_importance(logits[:, :classes], masks)

    def _raw_outputs(self, batch: list[dict[str, Any]]) -> list[tuple[Tensor, Tensor, Masks]]:
        """Return each image's class logits, boxes and masks."""
        images, outputs = self.preprocess(batch), []
        prediction, features = self.sem_seg_head(self.backbone(images.tensor))
        for index, item in enumerate(batch):
            logits, boxes, embeddings = (values[index] for values in prediction)
            sizes = tuple(images.tensor.shape[2:]), tuple(images.image_sizes[index])
            masks = Masks(embeddings, features[index], *sizes, self.output_size(item))
            outputs.append((logits, boxes, masks))
        return outputs

    def _result(
        self, logits: Tensor, boxes: Tensor, masks: Masks, as_labels: bool = False
    ) -> dict[str, Any]:
        post, result = self.postprocessor, dict[str, Any]()
        if self.semantic_on and as_labels:
            result["labels"] = post.labels(logits, masks)
        elif self.semantic_on:
            result["sem_seg"] = post.semantic(logits, masks)
        if self.panoptic_on:
            result["panoptic_seg"] = post.panoptic(logits, masks)
        if self.instance_on:
            result["instances"] = self._instances(post.choose(logits), boxes, masks)
        return result

    @torch.no_grad()
    def _instances_above(
        self, threshold: float, logits: Tensor, boxes: Tensor, masks: Masks
    ) -> Iterator[Instances]:
        top = self.postprocessor.choose(logits)
        top = top.only(top.scores >= threshold)  # a mask can only lower the score
        step = max(1, MASK_PIXELS_AT_ONCE // (masks.output[0] * masks.output[1]))
        for start in range(0, len(top.scores), step):
            instances = self._instances(top.only(slice(start, start + step)), boxes, masks)
            yield instances[instances.scores >= threshold]

    def _instances(self, top: TopPairs, boxes: Tensor, masks: Masks) -> Instances:
        found = self.postprocessor.instances(top, boxes, masks)
        return Instances(
            masks.output,
            pred_masks=found.masks,
            pred_boxes=Boxes(found.boxes),
            scores=found.scores,
            pred_classes=found.classes,
        )
