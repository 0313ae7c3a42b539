"""MaskDINO as a Detectron2 meta-architecture: the only file here that reads a config."""

from __future__ import annotations

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import BitMasks, Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from token_adapter.d2.config import PRECISIONS, require_choice
from token_adapter.d2.hook import attach
from token_adapter.errors import InputError
from token_adapter.ops.linear import set_precision
from token_adapter.projects.maskdino.boxes import from_corners
from token_adapter.projects.maskdino.decoder import BOX_STYLES, Decoder
from token_adapter.projects.maskdino.masks import Masks
from token_adapter.projects.maskdino.network import Head, Network
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.postprocess import Postprocessor
from token_adapter.projects.maskdino.resnet import BLOCKS_PER_STAGE, ResNet
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.projects.maskdino.training.criterion import DENOISING_MODES, Criterion, Recipe
from token_adapter.projects.maskdino.training.losses import PointSampling, Target, Weights


class _Described(Backbone):
    channels: dict[str, int]
    strides: dict[str, int]

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {
            name: ShapeSpec(channels=channels, stride=self.strides[name])
            for name, channels in self.channels.items()
        }


@BACKBONE_REGISTRY.register()
class TokenAdapterSwin(Swin, _Described):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        swin = cfg.MODEL.SWIN
        super().__init__(
            swin.EMBED_DIM,
            swin.DEPTHS,
            swin.NUM_HEADS,
            swin.WINDOW_SIZE,
            patch_size=swin.PATCH_SIZE,
            mlp_ratio=swin.MLP_RATIO,
            qkv_bias=swin.QKV_BIAS,
            qk_scale=swin.QK_SCALE,
            drop_path_rate=swin.DROP_PATH_RATE,
            patch_norm=swin.PATCH_NORM,
            ape=swin.APE,
            pretrain_img_size=swin.PRETRAIN_IMG_SIZE,
            use_checkpoint=swin.USE_CHECKPOINT,
        )


@BACKBONE_REGISTRY.register()
class TokenAdapterResNet(ResNet, _Described):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        resnet = cfg.MODEL.RESNETS
        require_choice(cfg, "MODEL.RESNETS.DEPTH", BLOCKS_PER_STAGE)
        require_choice(cfg, "MODEL.RESNETS.NORM", ["FrozenBN", "BN", "SyncBN"])
        require_choice(cfg, "MODEL.RESNETS.NUM_GROUPS", [1])
        require_choice(cfg, "MODEL.RESNETS.RES5_DILATION", [1])
        require_choice(cfg, "MODEL.RESNETS.DEFORM_ON_PER_STAGE", [[False] * 4])
        super().__init__(resnet.DEPTH, resnet.STRIDE_IN_1X1, resnet.NORM == "FrozenBN")


@META_ARCH_REGISTRY.register()
class TokenAdapterMaskDINO(nn.Module):
    """Takes and returns Detectron2's usual formats. Instance masks are boolean."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        dino = cfg.MODEL.MaskDINO
        self.backbone = build_backbone(cfg)
        self.postprocessor = _build_postprocessor(cfg)
        shapes = self.backbone.output_shape()
        self.sem_seg_head = _build_head(cfg, shapes)
        self.criterion = Criterion(
            cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, _build_recipe(cfg), dino.NO_OBJECT_WEIGHT
        )
        self.boxed_classes = _thing_classes(cfg) if dino.PANO_BOX_LOSS else None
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
        for name, values in {"mean": cfg.MODEL.PIXEL_MEAN, "std": cfg.MODEL.PIXEL_STD}.items():
            self.register_buffer(f"pixel_{name}", torch.tensor(values).view(3, 1, 1), False)
        # The decoder is cheap and ranks near-equal scores, so it stays in float32.
        for part in (self.backbone, self.sem_seg_head.pixel_decoder):
            set_precision(part, PRECISIONS[cfg.MODEL.PRECISION])
        attach(self, cfg)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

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
        """Return the model without its pre- and post-processing. The weights are shared."""
        return Network(self.backbone, self.sem_seg_head)

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """Return one result per image or, in training, the losses."""
        images = self.preprocess(batched_inputs)
        if self.training:
            return self._losses(batched_inputs, images.tensor)
        with torch.no_grad():
            prediction, features = self.sem_seg_head(self.backbone(images.tensor))
            padded = tuple(images.tensor.shape[2:])
            results = []
            for index, item in enumerate(batched_inputs):
                size = tuple(images.image_sizes[index])
                output = item.get("height", size[0]), item.get("width", size[1])
                logits, boxes, embeddings = (values[index] for values in prediction)
                masks = Masks(embeddings, features[index], padded, size, output)
                results.append(self.postprocess(logits, boxes, masks))
        return results

    def preprocess(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = [item["image"].to(self.device) for item in batched_inputs]
        normalised = [(image - self.pixel_mean) / self.pixel_std for image in images]
        return ImageList.from_tensors(normalised, self.size_divisibility)

    def postprocess(self, logits: Tensor, boxes: Tensor, masks: Masks) -> dict[str, Any]:
        result: dict[str, Any] = {}
        if self.semantic_on:
            result["sem_seg"] = self.postprocessor.semantic(logits, masks)
        if self.panoptic_on:
            result["panoptic_seg"] = self.postprocessor.panoptic(logits, masks)
        if self.instance_on:
            found = self.postprocessor.instances(logits, boxes, masks)
            result["instances"] = Instances(
                masks.output,
                pred_masks=found.masks,
                pred_boxes=Boxes(found.boxes),
                scores=found.scores,
                pred_classes=found.classes,
            )
        return result


def _build_head(cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> Head:
    head, dino = cfg.MODEL.SEM_SEG_HEAD, cfg.MODEL.MaskDINO
    features = head.DEFORMABLE_TRANSFORMER_ENCODER_IN_FEATURES
    if not features or not {*features} <= {*head.IN_FEATURES} <= shapes.keys():
        raise InputError(
            f"the encoder's features {features} must be among SEM_SEG_HEAD.IN_FEATURES "
            f"{head.IN_FEATURES}, and those among the backbone's {list(shapes)}"
        )
    if len(features) > head.TOTAL_NUM_FEATURE_LEVELS:
        raise InputError(f"TOTAL_NUM_FEATURE_LEVELS must be at least {len(features)}")
    require_choice(cfg, "MODEL.SEM_SEG_HEAD.FEATURE_ORDER", ["low2high", "high2low"])
    require_choice(cfg, "MODEL.SEM_SEG_HEAD.NORM", ["GN"])
    require_choice(cfg, "MODEL.SEM_SEG_HEAD.CONVS_DIM", [dino.HIDDEN_DIM])
    require_choice(cfg, "MODEL.MaskDINO.ENFORCE_INPUT_PROJ", [False])
    require_choice(cfg, "MODEL.MaskDINO.INITIALIZE_BOX_TYPE", BOX_STYLES)
    pixel_decoder = PixelDecoder(
        {name: shape.channels for name, shape in shapes.items() if name in head.IN_FEATURES},
        features,
        extra_levels=head.TOTAL_NUM_FEATURE_LEVELS - len(features),
        finest_first=head.FEATURE_ORDER == "low2high",
        width=head.CONVS_DIM,
        hidden=head.DIM_FEEDFORWARD,
        heads=dino.NHEADS,
        depth=head.TRANSFORMER_ENC_LAYERS,
        mask_width=head.MASK_DIM,
        dropout=dino.DROPOUT,
    )
    decoder = Decoder(
        head.NUM_CLASSES,
        queries=dino.NUM_OBJECT_QUERIES,
        levels=head.TOTAL_NUM_FEATURE_LEVELS,
        width=dino.HIDDEN_DIM,
        hidden=dino.DIM_FEEDFORWARD,
        depth=dino.DEC_LAYERS,
        mask_width=head.MASK_DIM,
        two_stage=dino.TWO_STAGE,
        learn_content=dino.LEARN_TGT,
        box_style=dino.INITIALIZE_BOX_TYPE,
        no_object_class=_has_no_object_class(cfg),
    )
    return Head(pixel_decoder, decoder)


def _build_recipe(cfg: CfgNode) -> Recipe:
    dino = cfg.MODEL.MaskDINO
    require_choice(cfg, "MODEL.MaskDINO.DN", DENOISING_MODES)
    terms = "CLASS", "BOX", "GIOU", "MASK", "DICE"
    return Recipe(
        weights=Weights(*(dino[f"{term}_WEIGHT"] for term in terms)),
        costs=Weights(*(dino[f"COST_{term}_WEIGHT"] for term in terms)),
        points=PointSampling(
            dino.TRAIN_NUM_POINTS, dino.OVERSAMPLE_RATIO, dino.IMPORTANCE_SAMPLE_RATIO
        ),
        deep_supervision=dino.DEEP_SUPERVISION,
        supervise_first_queries=dino.INITIAL_PRED,
        denoising=dino.DN,
        denoising_queries=dino.DN_NUM,
        denoising_noise=dino.DN_NOISE_SCALE,
    )


def _has_no_object_class(cfg: CfgNode) -> bool:
    dino = cfg.MODEL.MaskDINO
    return dino.SEMANTIC_CE_LOSS and dino.TEST.SEMANTIC_ON and not dino.TEST.PANOPTIC_ON


def _thing_classes(cfg: CfgNode) -> frozenset[int]:
    name = cfg.DATASETS.TRAIN[0] if cfg.DATASETS.TRAIN else ""
    things = name and MetadataCatalog.get(name).get("thing_dataset_id_to_contiguous_id")
    if not things:
        raise InputError(
            f"a panoptic model takes its thing classes from DATASETS.TRAIN, but {name!r} has none"
        )
    return frozenset(things.values())


def _build_postprocessor(cfg: CfgNode) -> Postprocessor:
    test = cfg.MODEL.MaskDINO.TEST
    return Postprocessor(
        things=_thing_classes(cfg) if test.PANOPTIC_ON else None,
        detections=cfg.TEST.DETECTIONS_PER_IMAGE,
        score_by_mask=not test.TEST_FOUCUS_ON_BOX,
        object_threshold=test.OBJECT_MASK_THRESHOLD,
        overlap_threshold=test.OVERLAP_THRESHOLD,
        temperature=test.PANO_TEMPERATURE if test.PANO_TRANSFORM_EVAL else None,
        no_object_class=_has_no_object_class(cfg),
        resize_scores=not (
            test.SEM_SEG_POSTPROCESSING_BEFORE_INFERENCE or test.PANOPTIC_ON or test.INSTANCE_ON
        ),
    )
