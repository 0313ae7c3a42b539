"""Other libraries' models, run through our blocks, against those libraries."""

import inspect
import itertools
from unittest import mock

import pytest
import timm
import torch
from timm.models import swin_transformer_v2
from torch import nn
from torchvision.models import swin_transformer as torchvision_swin

import token_adapter
from tests.support.helpers import METHODS, close, reduce, shake, small_swin
from tests.support.libraries import SWINS, TIMM_VIT, VITS, CheckoutBlock, timm_swin, vision_swin
from token_adapter import UnsupportedModelError
from token_adapter.blocks.span import SpanState
from token_adapter.hosts.backbones import Call
from token_adapter.hosts.discovery import find_backbone
from token_adapter.patch.apply import apply_setting
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def check_host(model, run, images, spans, method, **settings):
    """The model sits inside a larger one. At r = 0 it equals its host, and otherwise it differs."""
    outer, expected = nn.ModuleDict({"stem": nn.Identity(), "part": model}), run(model, images)
    keys = list(outer.state_dict())
    reduce(outer, method, lambda: run(model, images), r=0, **settings)
    with mock.patch.object(SpanState, "inject", wraps=SpanState.inject) as shrink:
        close(run(model, images), expected, 5e-4)
    assert shrink.call_count == spans and list(outer.state_dict()) == keys
    reduce(outer, method, lambda: run(model, images), r=0.4, **settings)
    assert 1e-3 < (run(model, images) - expected).norm() / expected.norm() < 1.5
    token_adapter.remove(outer)
    close(run(model, images), expected, 0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", SWINS)
def test_swin_equals_its_host(name, method):
    build, run, size = SWINS[name]
    spans = [{"stage": stage} for stage in (1, 2, 4)]
    check_host(shake(build()), run, torch.randn(2, 3, *size), 4, method, l_m=2, more_spans=spans)


@pytest.mark.parametrize("method", METHODS)
def test_a_checkouts_swin_equals_its_own_forward(method):
    def run(blocks, tokens):
        for block in blocks:
            block.H, block.W = 5, 7
            tokens = block(tokens, None)
        return tokens

    blocks = shake(nn.ModuleList([CheckoutBlock(0), CheckoutBlock(2)]))
    check_host(blocks, run, torch.randn(1, 35, 8), 1, method, stage=1, l_m=2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", VITS)
def test_vit_equals_its_host(name, method):
    build, run = VITS[name]
    run = run or (lambda model, images: model.forward_features(images))
    check_host(shake(build()), run, torch.randn(2, 3, 112, 224), 1, method, l_b=1, l_m=2)


@pytest.mark.parametrize("ops", ["auto", "pytorch"])
@pytest.mark.parametrize("name", VITS)
def test_every_block_on_our_operations_equals_its_host(name, ops, caplog):
    build, run = VITS[name]
    run = run or (lambda model, images: model.forward_features(images))
    model, images = shake(build()), torch.randn(2, 3, 112, 224)
    expected = run(model, images)
    apply_setting(model, Setting(every_block=True))
    token_adapter.set_ops(ops)
    try:
        close(run(model, images), expected, 5e-4)
        close(run(token_adapter.apply(model, "lines", l_b=2, l_m=1, r=0), images), expected, 5e-4)
    finally:
        token_adapter.set_ops("auto")
    assert sum("forward" in vars(module) for module in model.modules()) >= 3
    assert "its library's own code" not in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_detectron2s_vitdet_equals_its_host(method):
    vit = pytest.importorskip("detectron2.modeling.backbone.vit", reason="needs its main branch")
    windows = {"window_size": 5, "window_block_indexes": [0, 2], "use_rel_pos": True}
    model = shake(vit.ViT(112, 8, embed_dim=16, depth=3, num_heads=2, **windows))
    check_host(model, lambda m, x: m(x)["last_feat"], torch.randn(2, 3, 112, 160), 1, method, l_m=3)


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
        (
            lambda: timm.create_model("vit_tiny_patch16_224", qk_norm=True, **TIMM_VIT),
            "attn.q_norm",
        ),
        (with_wrapped_projection, "container.Sequential in place of a plain nn.Linear.*merge_and"),
        (lambda: nn.ModuleList([timm_swin(), timm_swin()]), "more than one backbone"),
    ],
)
def test_an_unsupported_model_is_refused_and_left_untouched(build, cause):
    model = build()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(UnsupportedModelError, match=cause):
        token_adapter.apply(model, l_m=2)
    assert all(vars(m).keys() == old.keys() for m, old in zip(model.modules(), before, strict=True))


EXTRAS = {
    "a layer": lambda part: part.add_module("extra", nn.Linear(2, 2)),
    "a function": lambda part: part.add_module("extra", nn.Tanh()),
    "a parameter": lambda part: part.register_parameter("extra", nn.Parameter(torch.ones(1))),
    "a buffer": lambda part: part.register_buffer("extra", torch.ones(1), persistent=False),
}


@pytest.mark.parametrize("name", [*SWINS, *VITS])
def test_a_part_that_a_later_release_adds_to_a_block_is_refused(name):
    model = (SWINS | VITS)[name][0]()
    block = find_backbone(model).stack(3)[1]
    attention = next(path for path, _ in block.named_children() if "att" in path)
    for path, add in itertools.product(["", attention], EXTRAS.values()):
        add(block.get_submodule(path))
        for setting in (Setting((Span("lines", l_m=2),)), Setting(every_block=True)):
            with pytest.raises(UnsupportedModelError, match=f"skip its {path}.?extra$"):
                apply_setting(model, setting)
        del block.get_submodule(path).extra
    token_adapter.apply(model, l_m=2)


def test_outside_a_span_a_wrapped_block_is_left_to_its_library():
    model, images = shake(with_wrapped_projection()), torch.randn(1, 3, 160, 224)
    expected = model(images)
    close(apply_setting(model, Setting(every_block=True))(images), expected, 5e-4)


def test_a_parameter_in_an_mlp_that_we_fuse_is_refused():
    model = VITS["timm ViT"][0]()
    EXTRAS["a parameter"](model.blocks[0].mlp)
    with pytest.raises(UnsupportedModelError, match=r"skip its mlp\.extra"):
        token_adapter.apply(model, l_m=2)


def test_timms_gated_attention_is_refused():
    if "gated" not in inspect.signature(timm.models.vision_transformer.Attention).parameters:
        pytest.skip("this timm has no gated attention")
    model = VITS["timm ViT"][0]()
    model.blocks[1].attn = timm.layers.Attention(16, 2, gated=True)
    with pytest.raises(UnsupportedModelError, match=r"skip its attn\.gate"):
        token_adapter.apply(model, l_m=2, r=0)


def test_dropout_in_training_is_refused_and_not_skipped():
    model = token_adapter.apply(timm_swin(proj_drop_rate=0.1), l_m=2)
    with pytest.raises(UnsupportedModelError, match="dropout"):
        model(torch.randn(1, 3, 160, 224))


@pytest.mark.parametrize("name", [*SWINS, *VITS])
def test_training_is_refused_only_for_a_dropout_that_the_block_has(name):
    backbone = find_backbone((SWINS | VITS)[name][0]().train())
    block, call = backbone.stack(3)[1], Call(torch.empty(0), (9, 9), {})
    backbone.host.view(block, call)
    rates = {
        (part, key)
        for part in block.modules()
        for key, value in vars(part).items()
        if isinstance(value, int | float)
        and ("dropout" in key or (key == "p" and isinstance(part, nn.Dropout)))
    }
    for part, key in rates:
        with mock.patch.object(part, key, 0.1), pytest.raises(UnsupportedModelError, match="drop"):
            backbone.host.view(block, call)


@pytest.mark.parametrize("name", ["timm ViT", "ViTDet, absolute positions"])
def test_a_group_is_attended_to_like_its_equal_tokens(name):
    model = shake(VITS[name][0]())
    backbone = find_backbone(model)
    view = backbone.host.idle_view(backbone.stack(1)[0])
    groups = Groups.from_leaders(torch.tensor([[0, 0, 0, 0, 0, 5, 6, 6]]), 3)
    means = torch.randn(1, 3, 16)
    expected = view.on_grid(groups.spread(means), (2, 4))
    close(groups.spread(view.on_groups(means, (2, 4), groups)), expected)


def test_groups_in_a_global_block_keep_their_relative_positions():
    backbone = find_backbone(shake(VITS["ViTDet"][0]()))
    view, tokens = backbone.host.idle_view(backbone.stack(1)[1]), torch.randn(1, 12, 16)
    alone = Groups.from_leaders(torch.arange(12)[None], 12)
    close(view.on_groups(tokens, (3, 4), alone), view.on_grid(tokens, (3, 4)))
    assert Groups.from_leaders(torch.tensor([[1, 1, 2, 4, 4]]), 3).cells().tolist() == [[1, 2, 4]]


def test_a_swins_own_scale_is_used():
    model, images = shake(timm_swin()), torch.randn(1, 3, 160, 224)
    for block in model.layers[2].blocks:
        block.attn.scale, block.attn.fused_attn = 1.5, False
    check_host(model, lambda m, x: m.forward_features(x), images, 1, "lines", l_m=2)
    ours, scaled = small_swin(), small_swin(qk_scale=1.5)
    scaled.load_state_dict(ours.state_dict())
    for block in find_backbone(ours).stages[0]:
        block.attn.qkv.weight[:8] *= 1.5 * 8**0.5
        block.attn.qkv.bias[:8] *= 1.5 * 8**0.5
    close(scaled(images)["res2"], ours(images)["res2"], 1e-3)


@pytest.mark.parametrize(
    "build", [lambda: timm_swin(drop_path_rate=0.7), lambda: small_swin(drop_path_rate=0.7)]
)
def test_drop_path_skips_each_branch_at_its_rate(build):
    backbone = find_backbone(
        token_adapter.apply(shake(build()).train(), "lines", stage=4, l_b=1, l_m=1, r=0)
    )
    grid = torch.randn(1, 5, 7, 64).expand(600, -1, -1, -1)
    untouched = (backbone.stack(4)[1].train()(grid) - grid).flatten(1).abs().amax(dim=1) < 1e-4
    assert untouched.float().mean() == pytest.approx(0.7**2, abs=0.07)
