"""The numbers that we print: timings against a fake clock, and counts against sums by hand."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support.helpers import close, command, small_network
from tests.support.hub_models import write_sam
from token_adapter import cli
from token_adapter.blocks import swin
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.measure import timer
from token_adapter.measure.flops import count_gflops
from token_adapter.measure.traffic import count_traffic
from token_adapter.ops import backend
from token_adapter.ops import graphs as compiling
from token_adapter.ops.rows import take_rows
from token_adapter.projects.maskdino.timed import BUILDS
from token_adapter.setting import Setting

ADAPTER = "MODEL.TOKEN_ADAPTER"


@pytest.fixture
def wait(monkeypatch):
    """Return a function that moves the clock on. Nothing else does."""
    waits = []
    for module in (timer, compiling):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: sum(waits)))
    monkeypatch.setattr(compiling, "_building", {"seconds": 0.0})
    return waits.append


@pytest.fixture
def compiled_graphs(monkeypatch, wait):
    """A compiler that takes 1,000 seconds, for graphs that take 1."""
    graphs, real = [], torch.compile

    def compiler(graph, _):
        graphs.append(graph), wait(1000)
        return lambda *inputs: wait(1) or graph(*inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda *a, **k: real(*a, **k, backend=compiler))
    return graphs


def benchmark(config, folder, *options):
    path = folder / "benchmark.json"
    cli.main(list(map(str, ["benchmark", "--config", config, "--json", path, *options])))
    return json.loads(path.read_text())["results"]


def test_turns_leave_out_the_warm_up(wait):
    seconds = iter([100, 200, 1, 10, 5, 30, 2, 20])
    passes = dict.fromkeys("ab", lambda: wait(next(seconds)))
    assert timer.time_in_turns(passes, 3) == {"a": (2, 1, 5), "b": (20, 10, 30)}


@torch.no_grad()
def test_each_part_gets_its_own_time(wait):
    network = small_network()
    network.backbone.norm0.register_forward_hook(lambda *_: wait(5))
    network.sem_seg_head.predictor.register_forward_hook(lambda *_: wait(2))
    network.register_forward_hook(lambda *_: wait(1))
    network.device = torch.device("cpu")
    with timer.PartTimer(network) as parts:
        for images in torch.randn(2, 1, 3, 32, 32):
            network(images)
    assert parts.seconds() == {"backbone": 10, "head": 4, "postprocessing": 2}


def test_benchmark_divides_the_unreduced_time_by_the_reduced(
    tiny_config, tmp_path, monkeypatch, wait, capsys
):
    def run_block(grid, *others, real=swin.run_block):
        wait(int(grid.shape[1] * grid.shape[2]) / 1000)
        return real(grid, *others)

    monkeypatch.setattr(swin, "run_block", run_block)
    options = [f"{ADAPTER}.STAGE", 1, f"{ADAPTER}.L_M", 2, f"{ADAPTER}.R_H", 0.5]
    unreduced, reduced = benchmark(tiny_config, tmp_path, "--size", 64, "--batch", 2, *options)
    later = 2 * 8 * 8 + 4 * 4 * 4 + 2 * 2 * 2
    slow, fast = (2 * 16 * 16 + later) / 1000, (2 * 8 * 12 + later) / 1000
    assert unreduced["seconds"]["median"] == pytest.approx(slow)
    assert reduced["images_per_second"] == pytest.approx(2 / fast)
    assert reduced["speed_up"] == pytest.approx(slow / fast)
    assert f" {slow / fast:.2f} " in capsys.readouterr().out


def test_benchmark_compiles_each_setting_once(tiny_config, tmp_path, compiled_graphs):
    options = ["MODEL.COMPILE", True, "MODEL.SWIN.DEPTHS", [1] * 4, f"{ADAPTER}.L_M", 1]
    results = benchmark(tiny_config, tmp_path, "--size", 32, *options)
    assert [result["seconds"]["slowest"] for result in results] == [1, 1]
    assert len(compiled_graphs) == 2 and results[1]["reduction_share"] > 0


@torch.no_grad()
def test_off_the_cpu_the_head_compiles_too_and_no_timer_sees_it(
    tiny_config, compiled_graphs, monkeypatch
):
    monkeypatch.setattr(backend, "TUNED_DEVICE", "none")
    inputs = [{"image": torch.randint(256, (3, 32, 64))}]
    model = load_model(load_config(tiny_config, ["MODEL.COMPILE", True]))
    with timer.PartTimer(model) as parts:
        (result,) = model(inputs)
    assert parts.seconds() == {"backbone": 1, "head": 1, "postprocessing": 0}
    assert compiling.building_seconds() == 2 * 1001
    close(result["sem_seg"], load_model(load_config(tiny_config))(inputs)[0]["sem_seg"], 1e-3)


def test_a_cpu_says_that_it_uses_no_cuda_graphs(tiny_config, monkeypatch, caplog):
    monkeypatch.setattr(backend, "_ran", set())
    model = load_model(load_config(tiny_config, ["MODEL.CUDA_GRAPHS", True]))
    assert "not used on cpu" in caplog.text and "forward" not in vars(model.backbone)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_flops_are_those_that_fvcore_counts():
    from fvcore.nn import FlopCountAnalysis

    steps = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.BatchNorm2d(8)
    steps += nn.Upsample(scale_factor=2, mode="bilinear"), nn.Linear(20, 7), nn.LayerNorm(7)
    model, images = nn.Sequential(*steps).eval(), torch.randn(2, 3, 6, 10)
    assert count_gflops(model, images) * 1e9 == pytest.approx(
        FlopCountAnalysis(model, images).total()
    )


@pytest.mark.parametrize("task", ["instance", "panoptic"])
def test_the_evaluation_benchmark_scores_every_image(task, tmp_path, monkeypatch):
    scored, entry = [], Evaluation.entry
    monkeypatch.setattr(Evaluation, "entry", lambda *a: scored.append(entry(*a)) or scored[-1])
    words = ["--scope", "evaluation", "--config", f"coco/{task}/swin_large_gpu", "--repeats", 10]
    command("benchmark", *words, "--json", tmp_path / "pace.json")
    report = json.loads((tmp_path / "pace.json").read_text())
    assert report["images_per_second"] == pytest.approx(1 / report["seconds_per_image"]["wall"])
    assert len(scored) == report["images"] == 10
    assert all(len(one["tallies"]) == (2 if task == "instance" else 4) for one in scored)
    assert all(any(one["tallies"]["mask AP"][2]) for one in scored)  # some masks hit
    assert scored[0]["coco_instances_results.json"].count("counts") == 100


def test_traffic_equals_a_sum_by_hand():
    class Steps(nn.Linear):
        def forward(self, x):  # (1, 100, 8)
            picked = take_rows(x, torch.arange(10, device=x.device))
            heads = super().forward(picked)[None].transpose(1, 2)
            return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    moved = [80, 80 + 2 * 320, 320 + 4 * (32 + 4) + 160, 4 * 160]
    assert count_traffic(Steps(8, 4), torch.empty(1, 100, 8)) == (len(moved), sum(moved))


def test_benchmark_counts_for_a_gpu_without_one(tiny_config, tmp_path):
    pytest.importorskip("triton")
    options = ["--count", "--scope", "model", "--size", 128, "MODEL.DEVICE", "cuda"]
    options += [f"{ADAPTER}.L_M", 2, f"{ADAPTER}.METHOD", "adaptive"]
    unreduced, reduced = benchmark(tiny_config, tmp_path, *options)
    plain, _ = benchmark(tiny_config, tmp_path, *options, "MODEL.OPS", "pytorch")
    backend.set_ops("auto")
    assert unreduced["launches"] < min(reduced["launches"], plain["launches"])
    assert unreduced["bytes_moved"] < plain["bytes_moved"]


@pytest.mark.parametrize("name", ["maskdino", "owl", "sam"])
def test_benchmark_takes_any_model_with_focus_in_int8(name, tiny_config, tmp_path, capsys):
    write_sam(tmp_path)
    config = tiny_config if name == "maskdino" else tmp_path / f"{name}.yaml"
    options = [
        "--size",
        64,
        f"{ADAPTER}.METHOD",
        "focus",
        f"{ADAPTER}.L_M",
        3,
        f"{ADAPTER}.R_H",
        0.7,
    ]
    timed = benchmark(config, tmp_path, "--repeats", 1, *options, "MODEL.PRECISION", "int8")
    assert timed[1]["gflops_per_image"] < timed[0]["gflops_per_image"]
    assert "calibrating on a random input" in capsys.readouterr().out
    unreduced, reduced = benchmark(config, tmp_path, "--count", *options, "MODEL.OPS", "pytorch")
    backend.set_ops("auto")
    assert 0 < unreduced["launches"] < reduced["launches"]


@pytest.mark.parametrize("name", [name for name in BUILDS if name.startswith("swin_large")])
def test_gpu_check_times_the_configs_that_it_names(name):
    cfg = load_config(f"coco/instance/{name}")
    assert BUILDS[name] == (
        Setting.from_config(cfg),
        False,
        cfg.MODEL.CUDA_GRAPHS,
        cfg.MODEL.COMPILE,
    )
