"""Building MaskDINO's parts from a Detectron2 config."""

from __future__ import annotations

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.errors import InputError
from token_adapter.projects.maskdino.decoder import BOX_STYLES, Decoder
from token_adapter.projects.maskdino.network import Head
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.postprocess import Postprocessor
from token_adapter.projects.maskdino.resnet import BLOCKS_PER_STAGE, ResNet
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.projects.maskdino.training.criterion import DENOISING_MODES, Recipe
from token_adapter.projects.maskdino.training.losses import PointSampling, Weights


class _ShapedBackbone(Backbone):
    channels: dict[str, int]
    strides: dict[str, int]

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {
            name: ShapeSpec(channels=channels, stride=self.strides[name])
            for name, channels in self.channels.items()
        }


@BACKBONE_REGISTRY.register()
class TokenAdapterSwin(Swin, _ShapedBackbone):
    size_divisibility = 32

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
class TokenAdapterResNet(ResNet, _ShapedBackbone):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        resnet = cfg.MODEL.RESNETS
        require_choice(cfg, "MODEL.RESNETS.DEPTH", BLOCKS_PER_STAGE)
        require_choice(cfg, "MODEL.RESNETS.NORM", ["FrozenBN", "BN", "SyncBN"])
        require_choice(cfg, "MODEL.RESNETS.NUM_GROUPS", [1])
        require_choice(cfg, "MODEL.RESNETS.WIDTH_PER_GROUP", [64])
        require_choice(cfg, "MODEL.RESNETS.STEM_OUT_CHANNELS", [64])
        require_choice(cfg, "MODEL.RESNETS.RES2_OUT_CHANNELS", [256])
        require_choice(cfg, "MODEL.RESNETS.RES5_DILATION", [1])
        require_choice(cfg, "MODEL.RESNETS.DEFORM_ON_PER_STAGE", [[False] * 4])
        super().__init__(resnet.DEPTH, resnet.STRIDE_IN_1X1, resnet.NORM == "FrozenBN")


def build_head(cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> Head:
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
    require_choice(cfg, "MODEL.SEM_SEG_HEAD.NAME", ["MaskDINOHead", "SemSegFPNHead"])  # or unset
    require_choice(cfg, "MODEL.SEM_SEG_HEAD.PIXEL_DECODER_NAME", ["MaskDINOEncoder"])
    require_choice(cfg, "MODEL.SEM_SEG_HEAD.COMMON_STRIDE", [4])
    require_choice(cfg, "MODEL.MaskDINO.TRANSFORMER_DECODER_NAME", ["MaskDINODecoder"])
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


def build_recipe(cfg: CfgNode) -> Recipe:
    dino = cfg.MODEL.MaskDINO
    require_choice(cfg, "MODEL.MaskDINO.DN", DENOISING_MODES)
    terms = "CLASS", "BOX", "GIOU", "MASK", "DICE"
    return Recipe(
        weights=Weights(*(dino[f"{term}_WEIGHT"] for term in terms)),
        costs=Weights(*(dino[f"COST_{term}_WEIGHT"] for term in terms)),
        points=PointSampling(
            dino.TRAIN_NUM_POINTS, dino.OVERSAMPLE_RATIO, dino.IMPORTANCE_SAMPLE_RATIO
        ),
        box_loss=dino.BOX_LOSS,
        deep_supervision=dino.DEEP_SUPERVISION,
        supervise_first_queries=dino.INITIAL_PRED,
        denoising=dino.DN,
        denoising_queries=dino.DN_NUM,
        denoising_noise=dino.DN_NOISE_SCALE,
    )


def _has_no_object_class(cfg: CfgNode) -> bool:
    dino = cfg.MODEL.MaskDINO
    has_softmax = dino.SEMANTIC_CE_LOSS and dino.TEST.SEMANTIC_ON
    if has_softmax and dino.TEST.PANOPTIC_ON:
        raise InputError("MODEL.MaskDINO.SEMANTIC_CE_LOSS is for models without PANOPTIC_ON")
    return has_softmax


def thing_classes(cfg: CfgNode) -> frozenset[int]:
    classes = model_classes(cfg)
    if not classes.things:
        raise InputError(
            f"a panoptic model needs things, but its classes, from {classes.origin}, are all "
            "stuff: set MODEL.MaskDINO.TEST.PANOPTIC_ON False, or mark things in MODEL.CLASSES"
        )
    return classes.things


def build_postprocessor(cfg: CfgNode) -> Postprocessor:
    require_choice(cfg, "TEST.AUG.ENABLED", [False])
    test = cfg.MODEL.MaskDINO.TEST
    return Postprocessor(
        things=thing_classes(cfg) if test.PANOPTIC_ON else None,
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
