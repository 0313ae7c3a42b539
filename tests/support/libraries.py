"""Small models of timm, torchvision and transformers."""

import timm
import torch
import transformers
from timm.layers import Mlp
from torch import nn
from torchvision.models import swin_transformer as torchvision_swin

from tests.support import naive
from token_adapter.blocks.modules import WindowAttentionWeights

DEPTHS, HEADS = [2, 2, 2, 2], [1, 2, 2, 4]
SWIN = transformers.SwinConfig(embed_dim=8, depths=DEPTHS, num_heads=HEADS, window_size=4)
VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
TIMM_VIT = {"embed_dim": 16, "depth": 3, "num_heads": 2, "dynamic_img_size": True}

SMALL_SWIN = {
    "img_size": (160, 224),
    "embed_dim": 8,
    "depths": DEPTHS,
    "num_heads": HEADS,
    "window_size": 4,
}


def timm_swin(size=(160, 224), **options):
    return timm.models.SwinTransformer(
        size, embed_dim=8, depths=DEPTHS, num_heads=HEADS, window_size=4, **options
    )


def vision_swin(**options):
    return torchvision_swin.SwinTransformer([4, 4], 8, DEPTHS, HEADS, [4, 4], **options)


class CheckoutBlock(nn.Module):
    """Has the parts and the calling convention of the block in MaskDINO and Mask2Former."""

    def __init__(self, shift):
        super().__init__()
        self.window_size, self.shift_size = 4, shift
        self.norm1, self.attn = nn.LayerNorm(8), WindowAttentionWeights(8, 2, 4, qkv_bias=True)
        self.drop_path, self.norm2, self.mlp = nn.Identity(), nn.LayerNorm(8), Mlp(8, 16)
        self.attn.scale = 0.5

    def forward(self, x, mask_matrix):
        normed = naive.pad_to(self.norm1(x).view(self.H, self.W, 8), (4, 4))
        table, shift = self.attn.relative_position_bias_table, (self.shift_size,) * 2
        attended = naive.window_attention(normed, self, (4, 4), shift, table)[: self.H, : self.W]
        return naive.finish_block(x, attended.flatten(0, 1), self)


SWINS = {
    "timm": (timm_swin, lambda model, x: model.forward_features(x), (160, 224)),
    "timm, shrunk windows": (
        lambda: timm_swin((64, 224)),
        lambda m, x: m.forward_features(x),
        (64, 224),
    ),
    "timm, any size": (
        lambda: timm_swin(strict_img_size=False),
        lambda model, x: model.forward_features(x),
        (148, 204),
    ),
    "timm, features_only": (
        lambda: timm.create_model("swin_tiny_patch4_window7_224", features_only=True, **SMALL_SWIN),
        lambda model, x: torch.cat([level.flatten() for level in model(x)]),
        (160, 224),
    ),
    "torchvision": (vision_swin, lambda model, x: model.features(x), (75, 203)),
    "SwinModel": (
        lambda: transformers.SwinModel(SWIN),
        lambda m, x: m(x).last_hidden_state,
        (125, 203),
    ),
    "SwinBackbone": (
        lambda: transformers.SwinBackbone(SWIN),
        lambda m, x: m(x).feature_maps[-1],
        (75, 203),
    ),
}


def hub_vit(name, **options):
    config = getattr(transformers, f"{name}Config")(image_size=32, **VIT, **options)
    return lambda: getattr(transformers, f"{name}Model")(config)


def last_state(model, images):
    return model(images, interpolate_pos_encoding=True).last_hidden_state


def plain_state(model, images):
    return model(images).last_hidden_state


def tower_state(model, images):
    return last_state(model.vision_model, images)


def with_text(family, name):
    text = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}
    config = getattr(transformers, f"{family}Config")(
        text_config=text | ids | {"intermediate_size": 32},
        vision_config=VIT | {"image_size": 32, "intermediate_size": 32},
    )
    return lambda: getattr(transformers, name)(config)


def sam():
    vision = {"image_size": 112, "window_size": 4, "global_attn_indexes": [1], "mlp_dim": 32}
    decoder, prompts = {"num_hidden_layers": 1, "mlp_dim": 8}, {"image_size": 112, "patch_size": 8}
    parts = {"mask_decoder_config": decoder, "prompt_encoder_config": prompts}
    return transformers.SamModel(transformers.SamConfig(vision_config=VIT | vision, **parts))


VITDET = {
    "window_size": 5,
    "window_block_indices": [0, 2],
    "use_relative_position_embeddings": True,
}
VITS = {
    "timm ViT": (lambda: timm.create_model("vit_tiny_patch16_224", **TIMM_VIT), None),
    "timm DeiT": (lambda: timm.create_model("deit_tiny_distilled_patch16_224", **TIMM_VIT), None),
    "timm DINOv2": (lambda: timm.create_model("vit_small_patch14_reg4_dinov2", **TIMM_VIT), None),
    "ViTModel": (hub_vit("ViT", intermediate_size=32, hidden_act="gelu_new"), last_state),
    "DeiTModel": (hub_vit("DeiT", intermediate_size=32), last_state),
    "Dinov2Model": (hub_vit("Dinov2", use_swiglu_ffn=True), last_state),
    "Dinov2WithRegistersModel": (hub_vit("Dinov2WithRegisters"), last_state),
    "DINOv3": (hub_vit("DINOv3ViT", intermediate_size=32, num_register_tokens=2), plain_state),
    "CLIP": (with_text("CLIP", "CLIPModel"), tower_state),
    "SigLIP": (with_text("Siglip", "SiglipModel"), tower_state),
    "OWL-ViT": (with_text("OwlViT", "OwlViTModel"), tower_state),
    "OWLv2": (with_text("Owlv2", "Owlv2Model"), tower_state),
    "SAM": (sam, lambda model, images: model.get_image_embeddings(images[..., :112])),
    "ViTDet": (hub_vit("VitDet", **VITDET), plain_state),
    "ViTDet, absolute positions": (
        hub_vit("VitDet", window_size=4, window_block_indices=[2]),
        plain_state,
    ),
}
