import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional as F

from tests.support.helpers import ROOT, close, shake, small_swin
from tests.support.libraries import SWINS, VITS
from tests.support.peaks import mlp_with_peaks, token_error
from token_adapter import apply
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import find_backbone
from token_adapter.measure.flops import count_gflops
from token_adapter.ops import backend, int8
from token_adapter.ops.linear import Joined, convolve, linear, two_layers
from token_adapter.ops.precision import compact, set_precision
from token_adapter.ops.quantised import rotate
from token_adapter.ops.versions import weights_version
from token_adapter.patch.copies import twin
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder

pytestmark = pytest.mark.skipif(not backend.onednn_types(), reason="int8 needs an x86 processor")


def in_int8(module):
    set_precision(module, torch.int8)
    return module


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("inputs, outputs", [(37, 90), (90, 37), (1, 1)])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_every_output_is_within_half_a_step_of_each_operand(inputs, outputs, bias):
    layer = in_int8(nn.Linear(inputs, outputs, bias))
    x = torch.randn(2, inputs, 9).transpose(1, 2) * torch.logspace(-3, 3, 9)[:, None]
    x[0, 0], x[0, 1], x[0, 2] = 0, x[0, 1].abs(), -x[0, 2].abs()
    layer.weight.copy_(layer.weight.bfloat16())
    given, tokens, weight = x.clone(), rotate(x.flatten(0, 1)).abs(), rotate(layer.weight).abs()
    of_token = tokens.amax(dim=1, keepdim=True) / 254
    of_row = weight.amax(dim=1) / 127  # at worst, two neighbours are both the largest
    bound = of_token * weight.sum(dim=1) + of_row * (tokens + of_token).sum(dim=1, keepdim=True)
    bound = bound.view(2, 9, outputs)
    assert ((linear(x, layer) - layer(x)).abs() <= bound + 1e-6).all()
    assert torch.equal(x, given)
    assert linear(x[:0], layer).shape == (0, 9, outputs)


@pytest.mark.parametrize("outputs", [4, 16])
@torch.no_grad()
def test_a_token_that_is_not_finite_spoils_its_own_result_only(outputs):
    x = torch.randn(3, 8)
    x[0, 3], x[1, 5] = torch.nan, torch.inf
    finite = linear(x, in_int8(nn.Linear(8, outputs))).isfinite()
    assert not finite[:2].any() and finite[2].all()


INSTRUCTION_SETS = {  # oneDNN's names, and Linux's
    "AVX2": "avx2",
    "AVX2_VNNI": "avx_vnni",
    "AVX512_CORE": "avx512bw",
    "AVX512_CORE_VNNI": "avx512_vnni",
    "AVX512_CORE_AMX": "amx_int8",
}


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_no_second_call_reorders_its_weights_and_no_sum_saturates(instructions):
    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else ["avx2"]
    if INSTRUCTION_SETS[instructions] not in flags:
        pytest.skip(f"this processor lacks {instructions}")
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": instructions, "ONEDNN_VERBOSE": "1"}
    command = [sys.executable, "-m", "tests.support.int8_calls"]
    log = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    assert ",reorder," in log  # as each weight is packed
    second_calls = re.findall(r"^second call$(.*?)^end$", log, re.DOTALL | re.MULTILINE)
    assert len(second_calls) == 16
    for call in second_calls:
        assert re.search(",(convolution|matmul),.*src:u8", call) and ",reorder," not in call


@torch.no_grad()
def test_joined_layers_and_pairs_stay_close():
    layers = nn.ModuleList([nn.Linear(8, 4096), nn.Linear(8, 9, False), nn.Linear(4096, 8)])
    first, other, second = in_int8(layers)
    x = torch.randn(2, 521, 8)
    joined = linear(x, Joined((first, other)))
    close(joined, torch.cat([linear(x, first), linear(x, other)], 2))
    assert 1e-4 < error(joined, torch.cat([first(x), other(x)], 2)) < 0.02
    fused = two_layers(x, first, "gelu", second)
    close(fused, linear(linear(x, first, "gelu"), second))
    assert 1e-4 < error(fused, second(F.gelu(first(x)))) < 0.03


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data[1, 2].zero_(),
        lambda layer: layer.weight.data[:, 4].mul_(1.01),
        lambda layer: layer.weight.data.copy_(layer.weight.roll(4, dims=1)),
        lambda layer: layer.bias.data.add_(1),
        lambda layer: layer.load_state_dict(nn.Linear(16, 24).state_dict(), assign=True),
    ],
)
@torch.no_grad()
def test_a_changed_layer_is_quantised_again(change):
    layers, x = in_int8(nn.ModuleList([nn.Linear(16, 24), nn.Linear(16, 24)])), torch.randn(5, 16)
    before = linear(x, Joined(tuple(layers)))
    change(layers[1])
    after = linear(x, Joined(tuple(layers)))
    assert not torch.equal(after, before)
    assert torch.equal(after, linear(x, Joined(tuple(copy.deepcopy(layers)))))


@torch.no_grad()
def test_a_command_reads_no_weight_again_but_follows_torchs_own_writes():
    layer, other, x = in_int8(nn.Linear(16, 24)), in_int8(nn.Linear(16, 24)), torch.randn(5, 16)
    compact(layer)
    before = linear(x, layer)
    with torch.profiler.profile() as profile:
        assert torch.equal(linear(x, layer), before)
    assert "aten::sum" not in {event.key for event in profile.key_averages()}
    layer.load_state_dict(other.state_dict())
    assert torch.equal(linear(x, layer), linear(x, other))


@pytest.mark.parametrize("kernel", [1, 3])
@torch.no_grad()
def test_a_convolution_stays_in_float32(kernel):
    layer, grid = in_int8(nn.Conv2d(16, 24, kernel, padding=kernel // 2)), torch.randn(3, 19, 5, 16)
    close(convolve(grid, layer), layer(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), 1e-5)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bf16_needs_its_instructions_whatever_onednn_would_emulate(has_instructions, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(backend, "onednn_types", backend.onednn_types.__wrapped__)
    assert ("bf16" in backend.fast_precisions(torch.device("cpu"))) == has_instructions


@pytest.mark.parametrize("activation", ["gelu", "relu"])
@pytest.mark.parametrize("is_sparse", [False, True])
@torch.no_grad()
def test_peaks_in_channels_that_vary_do_not_drown_the_other_channels(activation, is_sparse):
    first, second, x = mlp_with_peaks(is_sparse)
    expected = second(getattr(F, activation)(first(x)))
    in_int8(nn.ModuleList([first, second]))
    assert token_error(two_layers(x, first, activation, second), expected) < 0.07


@torch.no_grad()
def test_tokens_after_a_relu_have_a_copy_of_their_own_and_keep_a_nan_to_themselves():
    first, second = in_int8(nn.ModuleList([nn.Linear(8, 33), nn.Linear(33, 8)]))
    x = torch.randn(9, 8)
    x[0, 0] = torch.nan
    expected = second(first(x).relu())
    for _ in range(2):
        for y in (two_layers(x, first, "relu", second), linear(first(x).relu(), second)):
            assert y[0].isnan().all() and 1e-4 < error(y[1:], expected[1:]) < 0.02


@torch.no_grad()
def test_a_trained_swin_keeps_its_features(test_data):
    name = "microsoft/swin-tiny-patch4-window7-224"
    paths = sorted((test_data / "data/coco/val2017").iterdir())[:4]
    photos = [Image.open(path).convert("RGB") for path in paths]
    images = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    model, outputs = transformers.SwinModel.from_pretrained(name), []
    model.layernorm.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))
    model(**images)
    apply(model, precision="int8")(**images)
    assert 1e-3 < token_error(outputs[1], outputs[0]) < 0.07


@pytest.mark.parametrize("method", [None, "paper", "adaptive"])
@torch.no_grad()
def test_a_backbone_stays_close_and_float32_undoes_it(method):
    model, images = small_swin(), torch.randn(1, 3, 64, 96)
    if method:
        apply(model, method, stage=1, l_b=0, l_m=2)
    expected, attributes = model(images)["res5"], [set(vars(part)) for part in model.modules()]
    assert 1e-4 < error(in_int8(model)(images)["res5"], expected) < 0.05
    set_precision(model, torch.float32)
    assert torch.equal(model(images)["res5"], expected)
    assert attributes == [set(vars(part)) for part in model.modules()]


@pytest.mark.parametrize("encoder_r", [0, 0.5])
@torch.no_grad()
def test_the_encoder_stays_close(encoder_r):
    model = PixelDecoder({"res2": 8, "res3": 8}, width=32, hidden=64, depth=2).eval()
    apply(model, encoder_r=encoder_r)
    features = {"res2": torch.randn(2, 8, 12, 14), "res3": torch.randn(2, 8, 6, 7)}
    expected = model(features).memory
    assert 1e-4 < error(in_int8(model)(features).memory, expected) < 0.03


def test_gradients_and_flops_are_those_of_float32(monkeypatch, caplog):
    monkeypatch.setattr(backend, "_ran", set())
    model, images = small_swin(), torch.randn(1, 3, 32, 32)
    expected = model(images)["res5"], count_gflops(model, images)
    actual = in_int8(model)(images)["res5"], count_gflops(model, images)
    assert torch.equal(actual[0], expected[0]) and actual[1] == expected[1]
    assert caplog.text.count("float32, since gradients are on") == 1


@torch.no_grad()
def test_it_is_refused_where_it_cannot_run(monkeypatch):
    with pytest.raises(InputError, match="on a CPU only"):
        int8.require_support("cuda")
    with pytest.raises(InputError, match="needs float32 weights"):
        linear(torch.ones(1, 4), in_int8(nn.Linear(4, 4)).half())
    monkeypatch.setattr(backend, "onednn_types", dict)
    with pytest.raises(InputError, match="x86"):
        in_int8(nn.Linear(4, 4))


def test_compact_weights_give_the_same_results_and_float32_gradients():
    layer, x = in_int8(nn.Linear(16, 24)), torch.randn(5, 16)
    with torch.no_grad():
        expected = linear(x, layer)
        compact(layer, [layer])
        assert torch.equal(linear(x, layer), expected) and layer.weight.nbytes == 2 * 16 * 24
    close(linear(x, layer), F.linear(x, layer.weight.float(), layer.bias), 1e-6)


@pytest.mark.parametrize("name", [*SWINS, *VITS])
@torch.no_grad()
def test_every_linear_layer_of_a_hosts_blocks_runs_in_int8(name, monkeypatch):
    build, run, size = SWINS[name] if name in SWINS else (*VITS[name], (112, 224))
    run = run or (lambda model, images: model.forward_features(images))
    model, images, read = shake(build()), torch.randn(1, 3, *size), set()
    expected = run(model, images)

    def noting_version(weights):
        weights = list(weights)
        read.update(map(id, weights))
        return weights_version(weights)

    monkeypatch.setattr("token_adapter.ops.versions.weights_version", noting_version)
    apply(model, precision="int8")
    assert 1e-4 < error(run(model, images), expected) < 0.15
    blocks = find_backbone(model).stack(1)
    if name == "Dinov2Model":  # its gated MLP is run as it is, in float32
        blocks = [block.attention for block in blocks]
    layers = [part for block in blocks for part in block.modules()]
    assert {id(layer.weight) for layer in layers if isinstance(layer, nn.Linear)} <= read


@torch.no_grad()
def test_twins_share_their_int8_copy():
    layer = in_int8(nn.Linear(8, 16))
    assert int8.quantised(twin(layer)) is int8.quantised(layer) is not None
