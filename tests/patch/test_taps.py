"""Every output of a host, and every hook in it: equal to the library's at r = 0, or refused."""

import copy
import io
from functools import partial
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.layers import Mlp
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import token_adapter
from tests.support.helpers import METHODS, close, reduce, shake, small_swin
from token_adapter import UnsupportedModelError
from token_adapter.hosts.versions import COMPILING_TORCH
from token_adapter.reduction.merging import Merged

VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}
IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def timm_vit(**options):
    sizes = {"embed_dim": 16, "depth": 4, "num_heads": 2, "patch_size": 8}
    return shake(
        timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **sizes | options)
    )


def dinov2():
    return shake(transformers.Dinov2Model(transformers.Dinov2Config(image_size=32, **VIT)))


def depth_model(family):
    backbone = transformers.Dinov2Config(
        image_size=32, out_indices=[1, 2, 3, 4], reshape_hidden_states=False, **VIT
    )
    neck = {"neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 8, "patch_size": 8}
    own = {"reassemble_hidden_size": 16} if family == "DepthAnything" else {}
    config = getattr(transformers, f"{family}Config")(backbone_config=backbone, **neck, **own)
    model = shake(getattr(transformers, f"{family}ForDepthEstimation")(config))
    model.head.register_forward_pre_hook(lambda _, args: seen.append(args[0][-1]))
    return model


seen = []  # what enters a depth head, whose last ReLU may leave only zeros


def depth(model, images):
    return model(images).predicted_depth, seen.pop()


def hooked_block(model, images):
    outputs = []
    with model.layers[2].blocks[1].register_forward_hook(lambda *call: outputs.append(call[2])):
        model(images)
    return outputs


TAPPED = {
    "Depth Anything": (lambda: depth_model("DepthAnything"), depth),
    "DPT": (lambda: depth_model("DPT"), depth),
    "output_hidden_states": (dinov2, lambda m, x: m(x, output_hidden_states=True).hidden_states),
    "features_only": (lambda: timm_vit(features_only=True), lambda m, x: m(x)),
    "forward_intermediates": (timm_vit, lambda m, x: m.forward_intermediates(x)[1]),
    "stop_early": (
        timm_vit,
        lambda m, x: m.forward_intermediates(x, [1], stop_early=True, intermediates_only=True),
    ),
    "a hook on a block": (small_swin, hooked_block),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", TAPPED)
def test_taps_inside_a_span_equal_the_librarys(name, method, mode):
    build, run = TAPPED[name]
    model = build()
    with mode():
        expected = run(model, IMAGES)
        whole = model if name == "stop_early" else partial(run, model)
        reduce(model, method, lambda: whole(IMAGES), l_m=4, r=0)
        for ours, theirs in zip(run(model, IMAGES), expected, strict=True):
            assert theirs.shape == ours.shape
            close(ours + 0, theirs, 1e-3)


@torch.no_grad()
@pytest.mark.parametrize("method", METHODS[:3])
def test_a_tap_is_what_a_span_that_ended_there_gives(method):
    model = token_adapter.apply(timm_vit(), method, l_b=1, l_m=3)
    taps = model.forward_intermediates(IMAGES)[1]
    for count in (1, 2, 3):
        token_adapter.apply(model, method, l_b=1, l_m=count)
        close(taps[count], model.forward_intermediates(IMAGES)[1][count], 1e-6)


@torch.no_grad()
def test_a_tap_that_nobody_reads_is_never_restored():
    model = token_adapter.apply(dinov2(), "adaptive", l_m=4)
    with mock.patch.object(Merged, "restore", autospec=True, side_effect=Merged.restore) as restore:
        outputs = model(IMAGES, output_hidden_states=True)
        assert restore.call_count == 1 and type(outputs.last_hidden_state) is torch.Tensor
        assert outputs.hidden_states[2].sum() == outputs.hidden_states[2].sum()
        assert restore.call_count == 2
    file = io.BytesIO()
    torch.save(outputs.hidden_states, file)
    close(torch.load(io.BytesIO(file.getvalue()))[2], outputs.hidden_states[2] + 0, 0)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("edit", [lambda x: 2 * x, lambda x: (x[:, 3].mul_(2), None)[1]])
def test_tokens_changed_between_a_spans_blocks_are_used(edit, mode):
    model = timm_vit()
    model.blocks[1].register_forward_hook(lambda _, args, output: edit(output))
    with mode():
        expected = model.forward_features(IMAGES)
        close(token_adapter.apply(model, "lines", l_m=4, r=0).forward_features(IMAGES), expected)


@pytest.mark.skipif(torch.__version__ < COMPILING_TORCH, reason="needs a later compiler")
@torch.no_grad()
def test_taps_are_right_in_one_compiled_graph():
    torch.compiler.reset()
    model = token_adapter.apply(timm_vit(features_only=True), "lines", l_b=1, l_m=3)
    close(torch.compile(model, fullgraph=True, backend="eager")(IMAGES), model(IMAGES))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_on_two_sizes_gives_the_same_gradients(reentrant, monkeypatch):
    monkeypatch.setattr("timm.models._manipulate.use_reentrant_ckpt", lambda: reentrant)
    model = timm_vit().train()
    token_adapter.apply(model, "lines", l_b=1, l_m=2, more_spans=[{"l_b": 3, "l_m": 1}])
    gradients = []
    for checkpoints in (False, True):
        model.set_grad_checkpointing(checkpoints)
        model.zero_grad()
        sizes = IMAGES, IMAGES.transpose(2, 3), IMAGES[..., :32]
        sum(model(images).square().mean() for images in sizes).backward()
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
    close(*gradients)


def test_a_tap_that_would_get_no_gradient_is_refused():
    blocks = token_adapter.apply(small_swin(), l_m=4).layers[2].blocks
    tap = checkpoint(blocks[0], torch.randn(1, 6, 6, 32, requires_grad=True), use_reentrant=True)
    with pytest.raises(UnsupportedModelError, match="use_reentrant"):
        tap.sum()


class Doubled(Mlp):
    def forward(self, x):
        return 2 * super().forward(x)


def pruned():
    model = timm_vit()
    for layer in (model.blocks[1].attn.qkv, model.blocks[2].attn.proj, model.blocks[1].mlp.fc1):
        prune.l1_unstructured(layer, "weight", 0.5)
    return model


def with_hooks():
    model = timm_vit()
    model.blocks[1].mlp.fc2.register_forward_hook(lambda _, args, output: output + output[:, :1])
    model.blocks[2].norm1.register_forward_hook(lambda _, args, output: -output)
    return model


@torch.no_grad()
@pytest.mark.parametrize("build", [lambda: timm_vit(mlp_layer=Doubled), pruned, with_hooks])
def test_a_users_code_inside_a_block_runs(build):
    model = token_adapter.apply(build(), "adaptive", l_m=4, r=0)
    model(IMAGES)
    actual = shake(model).forward_features(IMAGES)  # pruning's hooks have new weights to mask
    close(actual, token_adapter.remove(model).forward_features(IMAGES), 5e-4)


@torch.no_grad()
def test_pruning_reaches_our_own_blocks():
    model = small_swin()
    layer = model.layers[2].blocks[0].attn.qkv
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.mul_(2)
    actual = model(IMAGES)
    prune.remove(layer, "weight")
    close(actual, model(IMAGES))


@torch.no_grad()
@pytest.mark.parametrize("part", ["attn", "attn.qkv", "ls1"])
def test_a_hook_that_cannot_run_is_refused_whenever_it_is_added(part):
    before, after = timm_vit(), token_adapter.apply(timm_vit(), l_m=4)
    for model in (before, after):
        model.blocks[2].get_submodule(part).register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedModelError, match=f"a hook on its {part} "):
        token_adapter.apply(before, l_m=4)
    with pytest.raises(UnsupportedModelError, match=f"a hook on its {part} "):
        after(IMAGES)


@torch.no_grad()
def test_attention_weights_are_refused_and_not_left_out():
    model = token_adapter.apply(dinov2(), l_m=2)
    model.set_attn_implementation("eager")
    with pytest.raises(UnsupportedModelError, match="output_attentions"):
        model(IMAGES, output_attentions=True)
    close(copy.deepcopy(model)(IMAGES).last_hidden_state, model(IMAGES).last_hidden_state, 0)


def double(x):
    return 2 * x


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
READERS = {
    "torch.tensor": lambda h: torch.tensor(h),
    "DLPack": lambda h: torch.from_dlpack(torch.utils.dlpack.to_dlpack(h)),
    "numpy": lambda h: torch.from_numpy(np.from_dlpack(h.detach())),
    "a traced function": lambda h: torch.jit.trace(double, torch.ones(1))(h) / 2,
    "tracing on it": lambda h: torch.jit.trace(double, h.detach())(h) / 2,
    "a scripted function": lambda h: torch.jit.script(double)(h) / 2,
    "a compiled function": lambda h: torch.compile(double, backend="aot_eager")(h) / 2,
    "a constructor": lambda h: torch.Tensor(h),
    "new_tensor": lambda h: torch.ones(1).new_tensor(h),
    "as_subclass": lambda h: h.as_subclass(torch.Tensor),
    "a parameter": lambda h: torch.nn.Parameter(h.data),
    "an operator": lambda h: torch.ops.aten.clone.default(h),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("reader", READERS)
def test_a_tap_is_right_however_it_is_read(reader, mode):
    if not HAS_TORCHSCRIPT and ("trac" in reader or "script" in reader):
        pytest.skip("this torch has no TorchScript")
    if reader == "as_subclass" and torch.__version__ < "2.10":
        pytest.skip("an older torch raises here")
    model = dinov2()
    with mode():
        expected = model(IMAGES, output_hidden_states=True).hidden_states[3]
        token_adapter.apply(model, "lines", l_b=1, l_m=3, r=0)
        tap = model(IMAGES, output_hidden_states=True).hidden_states[3]
        close(READERS[reader](tap), expected)


def test_a_gradient_through_a_tap_is_right_or_refused():
    model, gradients = dinov2(), []
    for _ in ("library", "ours"):
        tap = model(IMAGES, output_hidden_states=True).hidden_states[2]
        torch.utils.dlpack.to_dlpack(tap)  # a first read that keeps no graph of its own
        gradients.append(torch.autograd.grad(tap.square().sum(), model.embeddings.cls_token))
        token_adapter.apply(model, "lines", l_m=4, r=0)
    close(*gradients, 1e-3)
    tap = model(IMAGES, output_hidden_states=True).hidden_states[2]
    if HAS_TORCHSCRIPT:
        with pytest.raises(UnsupportedModelError, match="no gradient from TorchScript"):
            torch.jit.script(double)(tap).sum().backward()
