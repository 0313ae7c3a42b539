"""MaskDINO as a Detectron2 meta-architecture."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.structures import BitMasks, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.ready import Ready
from token_adapter.d2.modeling.result import Pending, Result, instances_of, segments_info, totals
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
from token_adapter.projects.maskdino.postprocess import instance_importance
from token_adapter.projects.maskdino.training.criterion import Criterion
from token_adapter.projects.maskdino.training.losses import Target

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
        self.freeze_at = max(0, cfg.MODEL.BACKBONE.FREEZE_AT)
        for module in self._frozen():
            module.requires_grad_(False)
        if self.freeze_at:  # an absolute position embedding goes with the stem
            for parameter in self.backbone.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.instance_on = dino.TEST.INSTANCE_ON
        self.panoptic_on = dino.TEST.PANOPTIC_ON
        self.semantic_on = dino.TEST.SEMANTIC_ON
        self.size_divisibility = dino.SIZE_DIVISIBILITY
        if self.size_divisibility < 0:
            self.size_divisibility = self.backbone.size_divisibility
        self.has_unused_weights = dino.DN == "no"

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        switches = cfg.MODEL.MaskDINO.TEST
        tasks = "instance", "panoptic", "semantic"
        return [task for task in tasks if switches[f"{task.upper()}_ON"]]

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
            return [self._output(*raw[:3]) for raw in self._raw_outputs(batched_inputs)]

    def launch(self, batch: list[dict[str, Any]], threshold: float | None) -> list[Pending]:
        postprocessor, pendings = self.postprocessor, []
        for logits, boxes, masks, total in self._raw_outputs(batch):
            tensors = {"total": total}
            if self.instance_on:
                tensors |= postprocessor.instances(logits, boxes, masks, threshold or 0.0)
            if self.panoptic_on:
                tensors |= postprocessor.winners(logits, masks)
            if self.semantic_on:
                tensors["labels"] = postprocessor.labels(logits, masks)
            pendings.append(Pending(tensors, partial(self._finish, masks.output[1])))
        return pendings

    def _finish(self, width: int, tensors: dict[str, Tensor]) -> Result:
        segments = self.postprocessor.segments(tensors) if self.panoptic_on else None
        return Result.from_tensors(tensors, width)._replace(segments=segments)

    @torch.no_grad()
    def importance(self, item: dict[str, Any]) -> Tensor:
        ((logits, _, masks, _),) = self._raw_outputs([item])
        classes = logits.shape[1] - self.postprocessor.no_object_class
        return instance_importance(logits[:, :classes], masks)

    def _raw_outputs(
        self, batch: list[dict[str, Any]]
    ) -> Iterator[tuple[Tensor, Tensor, Masks, Tensor]]:
        """Yield each image's class logits, boxes and masks, and the total of its outputs."""
        images = self.preprocess(batch)
        feature_maps = self.backbone(images.tensor)
        prediction, mask_features = self.sem_seg_head(feature_maps)
        sums = totals([*feature_maps.values(), *prediction, mask_features])
        del feature_maps
        for index, item in enumerate(batch):
            logits, boxes, embeddings = (values[index] for values in prediction)
            sizes = tuple(images.tensor.shape[2:]), tuple(images.image_sizes[index])
            masks = Masks(embeddings, mask_features[index], *sizes, self.output_size(item))
            yield logits, boxes, masks, sums[index]

    def _output(self, logits: Tensor, boxes: Tensor, masks: Masks) -> dict[str, Any]:
        """Return Detectron2's output, on the device."""
        postprocessor, output = self.postprocessor, dict[str, Any]()
        if self.semantic_on:
            output["sem_seg"] = postprocessor.semantic(logits, masks)
        if self.panoptic_on:
            winners = postprocessor.winners(logits, masks)
            segments = postprocessor.segments({name: part.cpu() for name, part in winners.items()})
            infos = segments_info(segments, postprocessor.things or ())
            output["panoptic_seg"] = segments.ids.to(self.device), infos
        if self.instance_on:
            tensors = postprocessor.instances(logits, boxes, masks)
            output["instances"] = instances_of(tensors, masks.output)
        return output
