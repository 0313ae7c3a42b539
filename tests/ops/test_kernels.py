"""The Triton kernels: on a GPU if there is one, and otherwise under Triton's interpreter."""

import argparse
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import token_adapter
from tests.support.helpers import ROOT, close, shake, small_network, small_swin
from token_adapter.ops import backend, deformable, norms, self_check
from token_adapter.ops.levels import stack_levels
from token_adapter.ops.window_attention import WindowAttention
from token_adapter.ops.windows import Tiling
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Make the dispatch take the paths of a GPU, with nothing checked or logged yet."""
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(backend, "_ran", set())
    monkeypatch.setattr(backend, "TUNED_DEVICE", "none")
    monkeypatch.setattr(backend, "KERNEL_DEVICE", DEVICE.type)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    token_adapter.set_ops("auto")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "tiling, depth",
    [
        (Tiling((13, 14), (12, 12), (6, 6)), 32),
        (Tiling((9, 15), (7, 7), (3, 3), rolls_first=True), 32),
        (Tiling((8, 16), (8, 8)), 32),
        (Tiling((3, 11), (5, 8), (2, 4)), 24),
        (Tiling((4, 9), (7, 7), (0, 3)), 8),
        (Tiling((2, 1), (1, 1)), 32),
    ],
)
def test_window_attention_equals_pytorch(tiling, depth, grouped, dtype):
    tokens, entries = (
        tiling.grid[0] * tiling.grid[1],
        (2 * tiling.window[0] - 1) * (2 * tiling.window[1] - 1),
    )
    rows = tokens // 2 if grouped else tokens
    qkv = torch.randn(2, rows, 6 * depth, device=DEVICE).to(dtype)
    groups = torch.randint(rows, (2, tokens), device=DEVICE) if grouped else None
    padding = None if depth == 8 else torch.randn(6 * depth, device=DEVICE).to(dtype)
    attention = WindowAttention(tiling, torch.randn(entries, 2, device=DEVICE), padding)
    expected = attention.with_pytorch(qkv.float(), groups)
    close(attention.with_kernel(qkv, groups).float(), expected, 2 * self_check.TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries, many, depth", [(1, 4096, 32), (13, 4096, 12), (70, 64, 32)])
def test_deformable_attention_equals_pytorch(monkeypatch, queries, many, depth, dtype):
    monkeypatch.setattr(deformable, "MANY_QUERIES", many)
    levels = stack_levels([(5, 7), (1, 1), (3, 2)])[::-1]
    values = torch.randn(2, 42, 2, depth, device=DEVICE).to(dtype)
    offsets = (2 * torch.randn(2, queries, 3, 2, 6, device=DEVICE)).to(dtype)
    offsets[0, 0, 0, 0, :2] = torch.tensor([6e4, -6e4])
    centres = torch.rand(2, queries, 3, 2, device=DEVICE)  # by level
    actual = deformable.KernelSampler(values, levels).from_offsets(offsets.flatten(2), centres)
    sides = torch.tensor([(level.width, level.height) for level in levels], device=DEVICE)
    pixels = (centres * sides).repeat_interleave(2, dim=2).transpose(2, 3)[:, :, :, None]
    x, y = (offsets[:, :, :2] + pixels).unbind(dim=2)
    expected = deformable.sample_grids(values, levels, x, y, offsets[:, :, 2].float().softmax(3))
    close(actual.float(), expected, self_check.TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("depth, points", [(32, 4), (12, 3)])
def test_the_kernel_places_and_weighs_points_as_pytorch_does(depth, points, dtype):
    form = dtype, DEVICE, 2, depth, 2, points, False
    assert self_check.deviation(deformable.probe_kernel, *form) < self_check.TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [5, 192, 3072])
def test_layer_norm_equals_pytorch_and_keeps_hooks(as_on_a_gpu, width, dtype):
    norm = shake(torch.nn.LayerNorm(width, eps=0.1)).to(DEVICE)
    tokens, update = 2 + torch.randn(2, 3, 2, width, device=DEVICE).transpose(1, 2)
    fused = norms.layer_norm(tokens, norm, update.to(dtype), dtype)
    assert fused.dtype == dtype and backend.implementations_used() == ["layer norm: Triton"]
    close(fused.float(), norm(tokens + update.to(dtype)), self_check.TOLERANCES[dtype])
    norm.register_forward_hook(lambda *call: -call[2])
    close(norms.layer_norm(tokens, norm), norm(tokens))


def test_group_norm_equals_pytorch(as_on_a_gpu):
    norm = shake(torch.nn.GroupNorm(3, 12)).to(DEVICE)
    grid = torch.randn(2, 5, 7, 12, device=DEVICE) + torch.arange(12, device=DEVICE)
    close(norms.group_norm(grid, norm), norm(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def test_a_network_runs_on_the_kernels_unless_told_not_to(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)  # tested below, and slow here
    network, images = small_network().to(DEVICE), torch.randn(1, 3, 32, 40, device=DEVICE)
    token_adapter.apply(network, "adaptive", stage=2, l_m=2, encoder_r=0.5)
    actual = network(images)
    for operation in ("window attention", "deformable attention", "layer norm"):
        assert f"{operation}: Triton" in backend.implementations_used()
    backend._ran.clear()
    token_adapter.set_ops("pytorch")
    close(actual, network(images), 2e-3)
    assert {line.split(": ")[1] for line in backend.implementations_used()} == {"PyTorch"}


@pytest.mark.parametrize("fault", [None, "wrong", "crash"])
def test_a_kernel_that_fails_its_check_is_replaced_loudly(as_on_a_gpu, caplog, fault):
    from token_adapter.ops.kernels import window_attention as kernel

    def launch(*args, real=kernel.launch):
        if fault == "crash":
            raise RuntimeError("no compiler")
        return real(*args) * (1.01 if fault else 1)

    attention = WindowAttention(Tiling((5, 6), (4, 4), (2, 2)), torch.randn(49, 1, device=DEVICE))
    qkv = torch.randn(1, 30, 48, device=DEVICE)
    with mock.patch.object(kernel, "launch", launch):
        close(attention(qkv), attention.with_pytorch(qkv, None))
        attention(qkv)
    assert caplog.text.count("IS SWITCHED OFF") == bool(fault)
    assert backend.implementations_used() == [
        f"window attention: {'PyTorch' if fault else 'Triton'}"
    ]


def test_the_kernels_stay_inside_one_compiled_graph(as_on_a_gpu):
    graphs = []
    stage = small_swin().layers[2].to(DEVICE)
    blocks = token_adapter.apply(torch.nn.Sequential(*stage.blocks[:2]), "lines", stage=1, l_m=1)
    grid = torch.randn(1, 5, 6, 32, device=DEVICE)
    compiled = torch.compile(blocks, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    close(compiled(grid), blocks(grid))
    (graph,) = graphs
    assert sum("token_adapter.window_attention" in str(n.target) for n in graph.graph.nodes) == 2


def test_the_head_keeps_its_sampling_kernel_when_compiled(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    network, graphs = small_network().to(DEVICE), []
    channels = network.backbone.channels.items()
    features = {name: torch.randn(1, width, 2, 3, device=DEVICE) for name, width in channels}
    part = network.sem_seg_head.pixel_decoder
    compiled = torch.compile(part, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    actual = compiled(features).memory
    assert sum("token_adapter.deformable" in str(n.target) for n in graphs[0].graph.nodes) == 2
    token_adapter.set_ops("pytorch")
    close(actual, part(features).memory, 2e-3)


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = ROOT / "tests/support/compile_kernels.py"
    environment["PYTHONPATH"] = str(ROOT)  # the checkout may not be installed
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    builds = [json.loads(line) for line in printed.splitlines()]
    assert len(builds) == 2 * 3 * 8
    for build in builds:
        assert build["binary_bytes"] > 0
        assert build["shared_bytes"] <= {80: 163, 90: 227}[build["architecture"]] * 1024, build


def test_gpu_check_reports_all_that_works_when_something_fails(as_on_a_gpu, monkeypatch, tmp_path):
    """On a model and levels small enough for the interpreter."""
    from token_adapter.cli import gpu_check
    from token_adapter.projects.maskdino import timed

    tiny = {"embed_dim": 8, "depths": (1, 1, 2, 1), "num_heads": (1, 1, 1, 1), "window_size": 1}
    monkeypatch.setattr(timed, "SWIN_LARGE", tiny)
    monkeypatch.setattr(timed, "ENCODER_LEVELS", [(2, 3)])
    monkeypatch.setattr(timed, "random_network", small_network().to)
    settings = {"bad": timed.Build(Setting((Span(l_m=99),))), "good": timed.Build(Setting())}
    monkeypatch.setattr(timed, "BUILDS", settings)
    monkeypatch.setattr(gpu_check, "DECODER_QUERIES", 3)
    monkeypatch.setattr(gpu_check, "find_spec", lambda _: None)  # as without Detectron2
    monkeypatch.setattr(self_check, "passes", lambda *_: False)
    checks = [("broken", torch.float32, lambda: 1 / 0), list(gpu_check._kernel_checks(DEVICE))[7]]
    monkeypatch.setattr(gpu_check, "_kernel_checks", lambda _: checks)
    path = tmp_path / "report.json"
    args = argparse.Namespace(size=32, precision="fp32", repeats=1, no_compile=True, json=path)
    args.network_size = 32, 64
    with pytest.raises(token_adapter.InputError, match="a kernel fails"):
        gpu_check.check_and_time(args, DEVICE)
    report = json.loads(path.read_text())
    assert [kernel["passed"] for kernel in report["kernels"]] == [False, True]
    assert list(report["failures"]) == ["broken", "bad"]
    assert list(report["MaskDINO at 32 x 64"]) == ["good"]
    assert report["Swin-L at 32 x 32"]["ours, adaptive, all of stage 3"]["median"] > 0
    assert "grid_sample" in report["Deformable attention, decoder"]
