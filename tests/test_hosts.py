"""Other libraries' models, run through our blocks, against those libraries."""

from unittest import mock

import naive
import pytest
import timm
import torch
import transformers
from helpers import close, shake
from timm.models import swin_transformer_v2
from torch import nn
from torchvision.models import swin_transformer as torchvision_swin

import token_adapter
from token_adapter import UnsupportedModelError
from token_adapter.hosts import swin, vit
from token_adapter.hosts.modules import Mlp, WindowAttentionWeights
from token_adapter.settings import METHODS

DEPTHS, HEADS = [2, 2, 2, 2], [1, 2, 2, 4]
SWIN = transformers.SwinConfig(embed_dim=8, depths=DEPTHS, num_heads=HEADS, window_size=4)
VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
TIMM_VIT = {"embed_dim": 16, "depth": 3, "num_heads": 2, "dynamic_img_size": True}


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


VITS = {
    "timm ViT": (lambda: timm.create_model("vit_tiny_patch16_224", **TIMM_VIT), None),
    "timm DeiT": (lambda: timm.create_model("deit_tiny_distilled_patch16_224", **TIMM_VIT), None),
    "timm DINOv2": (lambda: timm.create_model("vit_small_patch14_reg4_dinov2", **TIMM_VIT), None),
    "ViTModel": (hub_vit("ViT", intermediate_size=32, hidden_act="gelu_new"), last_state),
    "DeiTModel": (hub_vit("DeiT", intermediate_size=32), last_state),
    "Dinov2Model": (hub_vit("Dinov2", use_swiglu_ffn=True), last_state),
    "Dinov2WithRegistersModel": (hub_vit("Dinov2WithRegisters"), last_state),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def check_host(model, run, images, module, spans, method, **settings):
    """The model sits inside a larger one. At r = 0 it equals its host, and otherwise it differs."""
    outer, expected = nn.ModuleDict({"stem": nn.Identity(), "part": model}), run(model, images)
    keys = list(outer.state_dict())
    token_adapter.apply(outer, method, r=0, **settings)
    with mock.patch.object(module, "run_span", wraps=module.run_span) as run_span:
        close(run(model, images), expected, 5e-4)
    assert run_span.call_count == spans and list(outer.state_dict()) == keys
    token_adapter.apply(outer, method, r=0.4, **settings)
    assert 1e-3 < (run(model, images) - expected).norm() / expected.norm() < 1.5
    token_adapter.remove(outer)
    close(run(model, images), expected, 0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", SWINS)
def test_swin_equals_its_host(name, method):
    build, run, size = SWINS[name]
    spans = [{"stage": stage} for stage in (1, 2, 4)]
    check_host(
        shake(build()), run, torch.randn(2, 3, *size), swin, 4, method, l_m=2, more_spans=spans
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_checkouts_swin_equals_its_own_forward(method):
    def run(blocks, tokens):
        for block in blocks:
            block.H, block.W = 5, 7
            tokens = block(tokens, None)
        return tokens

    blocks = shake(nn.ModuleList([CheckoutBlock(0), CheckoutBlock(2)]))
    check_host(blocks, run, torch.randn(1, 35, 8), swin, 1, method, stage=1, l_m=2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", VITS)
def test_vit_equals_its_host(name, method):
    build, run = VITS[name]
    run = run or (lambda model, images: model.forward_features(images))
    check_host(shake(build()), run, torch.randn(2, 3, 112, 224), vit, 1, method, l_b=1, l_m=2)


def with_wrapped_projection():
    model = timm_swin()
    attention = model.layers[2].blocks[1].attn
    attention.qkv = nn.Sequential(attention.qkv)
    return model


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: vision_swin(block=torchvision_swin.SwinTransformerBlockV2), "no Swin or ViT"),
        (lambda: swin_transformer_v2.SwinTransformerV2(embed_dim=24), "no Swin or ViT"),
        (lambda: timm.create_model("vit_tiny_patch16_224", qk_norm=True, **TIMM_VIT), "norms"),
        (with_wrapped_projection, "plain nn.Linear"),
        (lambda: nn.ModuleList([timm_swin(), timm_swin()]), "more than one backbone"),
    ],
)
def test_an_unsupported_model_is_refused_and_left_untouched(build, cause):
    model = build()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(UnsupportedModelError, match=cause):
        token_adapter.apply(model, l_m=2)
    assert all(vars(m).keys() == old.keys() for m, old in zip(model.modules(), before, strict=True))


def test_dropout_in_training_is_refused_and_not_skipped():
    model = token_adapter.apply(timm_swin(proj_drop_rate=0.1), l_m=2)
    with pytest.raises(UnsupportedModelError, match="dropout"):
        model(torch.randn(1, 3, 160, 224))
