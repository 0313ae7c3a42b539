import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import token_adapter
from tests.support.helpers import close, small_swin
from token_adapter.ops import backend
from token_adapter.ops.canvas import Canvas
from token_adapter.ops.deformable import point_weights, sample_grids, sample_then_project
from token_adapter.ops.global_attention import attend, by_head
from token_adapter.ops.levels import stack_levels
from token_adapter.ops.linear import activate, convolve_maps, in_pieces, linear
from token_adapter.ops.precision import set_precision
from token_adapter.ops.window_attention import WindowAttention
from token_adapter.ops.windows import Tiling, grid_parts
from token_adapter.projects.maskdino import encoder
from token_adapter.projects.maskdino.masks import Masks
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder


@pytest.mark.parametrize(
    "name, function",
    [
        ("none", nn.Identity()),
        ("relu", F.relu),
        ("gelu", F.gelu),
        ("gelu_tanh", nn.GELU("tanh")),
        ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_linear_equals_torch(name, function, gradients):
    layer, x = nn.Linear(7, 5), 3 * torch.randn(2, 7, 9).transpose(1, 2)
    with torch.set_grad_enabled(gradients):
        close(linear(x, layer, name), function(layer(x)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
@torch.no_grad()
def test_a_gpu_takes_the_tanh_form_only_where_rounding_hides_it(activation, dtype, monkeypatch):
    monkeypatch.setattr(backend, "TUNED_DEVICE", "none")
    monkeypatch.setattr(backend, "wants_triton", lambda x: True)
    layer, x = nn.Linear(7, 5).to(dtype), torch.randn(2, 9, 7).to(dtype)
    with torch.profiler.profile() as profile:
        y = linear(x, layer, activation)
    close(y, activate(layer(x), activation), 1e-6 if dtype == torch.float32 else 1e-2)
    unfused = {("gelu", torch.float32), ("gelu", torch.float16), ("gelu_tanh", torch.float32)}
    is_fused = any(event.name == "aten::_addmm_activation" for event in profile.events())
    assert is_fused == ((activation, dtype) not in unfused)


@torch.no_grad()
def test_pieces_cover_every_row():
    a, b = torch.randn(2, 2, 23, 3)
    close(in_pieces(torch.add, a, b, rows=8), a + b, 0)


def test_the_tuned_backbone_equals_the_differentiable_one():
    model, images = small_swin(), torch.randn(2, 3, 190, 230)
    with torch.inference_mode():  # and what it caches must serve the pass with gradients
        tuned = model(images)
    plain = model(images)
    plain["res5"].sum().backward()
    close(tuned, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_stays_close_with_float32_outputs(dtype):
    model, images = small_swin(), torch.randn(1, 3, 64, 96)
    expected = model(images)["res5"]
    set_precision(model, dtype)
    actual = model(images)["res5"]
    assert actual.dtype == torch.float32
    assert 0 < (actual - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_cpu_without_half_precision_warns_and_agrees_with_torch(dtype, monkeypatch, caplog):
    monkeypatch.setattr(backend, "onednn_types", lambda: {dtype: False})
    monkeypatch.setattr(backend, "_ran", set())
    dense, conv = nn.Linear(9, 5).to(dtype), nn.Conv2d(3, 4, 3, 2, 1).to(dtype)
    maps = torch.randn(2, 3, 8, 9)
    torch.testing.assert_close(linear(maps, dense), dense(maps.to(dtype)), atol=1e-2, rtol=1e-2)
    expected = conv(maps.to(dtype))
    torch.testing.assert_close(convolve_maps(maps, conv), expected, atol=1e-2, rtol=1e-2)
    assert caplog.text.count("this CPU lacks the instructions") == 1


@pytest.mark.parametrize("sizes", [[(5, 7), (3, 4), (1, 1)], [(1, 2), (2, 9), (4, 18)]])
@torch.no_grad()
def test_every_deformable_sampler_equals_a_loop(sizes):
    levels, heads, points = stack_levels(sizes), 2, 2
    tokens, projection = torch.randn(2, sum(map(math.prod, sizes)), 8), nn.Linear(8, 8)
    extent = torch.tensor(sizes).repeat_interleave(points, dim=0)
    y, x = ((torch.rand(2, 6, heads, 6) * 1.8 - 0.4) * extent[:, axis] for axis in (0, 1))
    x[0, 0], y[0, 1] = -1e4, 1e4
    weights = torch.rand_like(x)
    values = projection(tokens).unflatten(2, (heads, -1))

    expected = torch.zeros(2, 6, heads, 4)
    for index in torch.cartesian_prod(*map(torch.arange, x.shape)).tolist():
        level, (image, query, head, _) = levels[index[3] // points], index
        rows = (1 - (torch.arange(level.height) + 0.5 - y[tuple(index)]).abs()).clamp(min=0)
        columns = (1 - (torch.arange(level.width) + 0.5 - x[tuple(index)]).abs()).clamp(min=0)
        sample = torch.einsum("y,x,yxd->d", rows, columns, level.grid(values)[image, :, :, head])
        expected[image, query, head] += weights[tuple(index)] * sample

    close(sample_grids(values, levels, x, y, weights), expected.flatten(2))
    close(sample_then_project(tokens, projection, levels, x, y, weights), expected.flatten(2))
    canvas = Canvas(tokens, levels, heads, torch.float32)
    canvas.paint(tokens, projection)
    close(canvas.sample(x, y, weights), expected.flatten(2))


@pytest.mark.parametrize("output", [(37, 50), (700, 1500), (1, 3)])
@torch.no_grad()
def test_mask_bands_equal_resizing_twice(output):
    masks = Masks(torch.randn(5, 4), torch.randn(16, 24, 4), (64, 96), (51, 90), output)
    logits = torch.einsum("qc,hwc->qhw", masks.embeddings, masks.features)[None, [3, 1]]
    padded = F.interpolate(logits, (64, 96), mode="bilinear")
    expected = F.interpolate(padded[..., :51, :90], output, mode="bilinear")[0]
    close(torch.cat([band for _, band in masks.bands(torch.tensor([3, 1]))], dim=1), expected)


@pytest.mark.parametrize("finest_first", [True, False])
def test_two_extra_levels_are_ordered_as_in_the_original(finest_first):
    decoder = PixelDecoder(
        {"res5": 4}, extra_levels=2, finest_first=finest_first, width=32, depth=0
    )
    seen = []
    decoder.transformer.register_forward_pre_hook(lambda _, args: seen.extend(args[1:]))
    decoder({"res5": torch.randn(1, 4, 8, 8)})
    tokens, positions = ([level.height for level in levels] for levels in seen)
    assert (tokens, positions) == (
        ([8, 2, 4], [8, 4, 2]) if finest_first else ([2, 4, 8], [4, 2, 8])
    )


@pytest.mark.parametrize("biased", [False, True])
def test_tuned_global_attention_equals_the_plain_one(biased):
    qkv, bias = torch.randn(2, 801, 48), torch.rand(2, 801) if biased else None
    with torch.no_grad():
        tuned = attend(*by_head(qkv, 3, 2), bias)
    close(tuned, attend(*by_head(qkv, 3, 2), bias), 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[1, 2].add_(1),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.data[:, 1:4:2].neg_(),
        lambda layer: layer.weight[5].copy_(layer.weight[5].roll(2)),
        lambda layer: layer.weight.data[1, 2].zero_(),
        lambda layer: layer.weight.data.clamp_(max=0.999 * layer.weight.max()),
        lambda layer: layer.weight.data.copy_(layer.weight.roll(2, dims=1)),
        lambda layer: layer.weight.detach().numpy()[7, 8:9].fill(0),
        lambda layer: layer.load_state_dict(nn.Linear(layer.in_features, 50).state_dict()),
        lambda layer: setattr(layer.weight, "data", torch.randn_like(layer.weight)),
    ],
)
@pytest.mark.parametrize("width", [70, 71])
@torch.no_grad()
def test_a_changed_weight_is_not_served_from_its_packed_copy(change, width):
    layer, x = nn.Linear(width, 50), torch.randn(3, width)
    before = linear(x, layer)
    change(layer)
    close(linear(x, layer), layer(x), 2e-6)
    assert (before - layer(x)).abs().max() > 1e-5


@pytest.mark.parametrize("share", [0, 0.5, 0.97])
@pytest.mark.parametrize("sizes", [[(9, 11), (5, 6)], [(2, 3), (9, 11), (1, 2)], [(7, 8)]])
def test_the_encoder_in_place_equals_the_differentiable_one(sizes, share, monkeypatch):
    for module in ("encoder", "queries"):
        monkeypatch.setattr(f"token_adapter.blocks.{module}.PIECE_QUERIES", 8)
    # Any value that the canvas reads without having written it would show.
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, *size, **kind: x.new_full(size, torch.nan, **kind)
    )
    levels, model = stack_levels(sizes), encoder.DeformableEncoder(16, 8, 2, len(sizes), 2, 0.0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    token_adapter.apply(model, encoder_r=share)
    tokens = torch.randn(2, sum(map(math.prod, sizes)), 16)
    with torch.no_grad():
        tuned = model(tokens.clone(), levels, levels)
    close(tuned, model(tokens, levels, levels))


@pytest.mark.parametrize("rolls_first", [False, True])
@pytest.mark.parametrize("shift", [(0, 0), (2, 1), (0, 1)])
@pytest.mark.parametrize("grid", [(8, 9), (9, 11), (15, 7), (1, 2), (5, 3)])
@torch.no_grad()
def test_attention_in_parts_equals_that_on_the_padded_grid(grid, shift, rolls_first):
    tiling, padding = Tiling(grid, (4, 3), shift, rolls_first), torch.randn(24)
    attention = WindowAttention(tiling, torch.randn(35, 2), None if rolls_first else padding, 0.3)
    qkv = torch.randn(2, math.prod(grid), 24)
    for most in (1, 30, 1000):
        result = torch.full_like(qkv[..., :8], torch.nan)
        for part in grid_parts(tiling, most):
            result[:, part.tokens] = attention.in_part(part.runs, qkv[:, part.tokens])
        close(result, attention.with_pytorch(qkv, None), 1e-5)


@pytest.mark.parametrize("offset", [0, 200, -200])
@torch.no_grad()
def test_point_weights_are_a_softmax_at_any_level(offset):
    logits = 5 * torch.randn(2, 7, 3, 4, 20)[:, :, 2]
    logits[0, 0, 0] += offset
    close(point_weights(logits), logits.double().softmax(dim=3).float(), 1e-5)
