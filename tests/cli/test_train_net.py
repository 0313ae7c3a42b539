import json
import os
import subprocess
import sys
from itertools import islice

import pytest
import torch
from detectron2.config import LazyConfig, instantiate

from tests.support.helpers import ROOT, close, evaluate
from token_adapter import cli
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.training.optimizer import build_optimizer
from token_adapter.measure import timer
from token_adapter.projects.maskdino.network import Head
from token_adapter.projects.maskdino.postprocess import Postprocessor
from token_adapter.projects.maskdino.swin import Swin

ADAPTER = "MODEL.TOKEN_ADAPTER"


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_evaluation_ends_on_one_table(tiny_config, tmp_path, capsys, precision):
    options = [f"{ADAPTER}.L_M", "3", "MODEL.PRECISION", precision, "TEST.MAX_IMAGES", "3"]
    results = evaluate(tiny_config, tmp_path, *options)
    assert {"bbox", "segm", "panoptic_seg", "sem_seg"} <= results.keys()
    assert results["sem_seg"]["pACC"] > 0
    assert (results["images"], results["settings"]["TOKEN_ADAPTER"]["L_M"]) == (3, 3)
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 10
    assert all(name in printed for name in ("mask AP", "PQ", "mIoU", "backbone", "head", "post"))
    assert "AP50" in (tmp_path / "log.txt").read_text()


def test_each_part_is_charged_its_own_time(tiny_config, tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(timer, "clock", lambda: now[0])

    def taking(seconds, function):
        def slow(*arguments):
            now[0] += seconds
            return function(*arguments)

        return slow

    for kind, method, seconds in (
        (Swin, "forward", 100),
        (Head, "forward", 20),
        (Postprocessor, "winners", 3),
        (Evaluation, "entry", 7000),  # scoring is no part of the model
    ):
        monkeypatch.setattr(kind, method, taking(seconds, getattr(kind, method)))
    monkeypatch.setattr("token_adapter.d2.engine.evaluation.perf_counter", lambda: now[0])
    monkeypatch.setattr("token_adapter.d2.engine.timing.perf_counter", lambda: now[0])
    results = evaluate(tiny_config, tmp_path, "TEST.MAX_IMAGES", 2)
    expected = {"backbone": 100, "head": 20, "postprocessing": 3, "total": 123}
    assert results["seconds_per_image"] == expected | {"scoring": 7000, "wall": 7123}
    assert results["images_per_second"] == 1 / 7123


@pytest.mark.parametrize("enabled", [True, False])
def test_gradients_are_clipped_together_before_the_step(enabled):
    clip = "SOLVER.CLIP_GRADIENTS"
    cfg = load_config("sample/train", [f"{clip}.ENABLED", enabled, f"{clip}.CLIP_VALUE", 0.5])
    model = torch.nn.Sequential(
        torch.nn.Linear(1, 1, bias=False), torch.nn.LayerNorm(1, bias=False)
    )
    optimizer = build_optimizer(cfg, model)
    for parameter, gradient in zip(model.parameters(), (3.0, 4.0), strict=True):
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()
    used = [10 * optimizer.state[parameter]["exp_avg"].item() for parameter in model.parameters()]
    assert used == pytest.approx([0.3, 0.4] if enabled else [3, 4], rel=1e-4)


@pytest.mark.parametrize(
    "options, cause",
    [
        ([f"{ADAPTER}.STAGE", "5", f"{ADAPTER}.L_M", 1], "STAGE must be"),
        ([f"{ADAPTER}.L_B", "3", f"{ADAPTER}.L_M", "2"], "stage 3 has 4 blocks"),
        ([f"{ADAPTER}.L_M", "1", "MODEL.BACKBONE.NAME", "build_resnet_backbone"], "ResNet cannot"),
        (["MODEL.WEIGHTS", "absent.pth"], "no such file: absent.pth"),
        (["MODEL.MaskDINO.DEC_LAYERS", "3"], "missing"),
        (["MODEL.SEM_SEG_HEAD.NUM_CLASSES", "3"], "has 3 classes .* has 10"),
        (["MODEL.SEM_SEG_HEAD.PIXEL_DECODER_NAME", "Nonsense"], "must be MaskDINOEncoder"),
        (["TEST.EXPECTED_RESULTS", "[segm]"], "must look like"),
        (
            ["MODEL.SWIN.QK_SCALE", 1e39],
            r"000000\.png are not finite in fp32",
        ),
        (["MODEL.DEVICE", "cuda:99"], "no such GPU"),
        (["DATASETS.TEST", "[absent]"], "no dataset is registered as 'absent'"),
    ],
)
def test_bad_input_stops_with_one_line(tiny_config, tmp_path, options, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}") as stop:
        evaluate(tiny_config, tmp_path, *options)
    assert "\n" not in stop.value.code
    assert not (tmp_path / "results.json").exists()


def test_the_script_names_a_missing_dataset(tmp_path):
    command = [sys.executable, ROOT / "train_net.py", "--eval-only"]
    command += ["--config-file", ROOT / "configs/coco/panoptic/swin_large.yaml"]
    environment = {**os.environ, "DETECTRON2_DATASETS": str(tmp_path)}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert "panoptic_val2017.json" in line and "DETECTRON2_DATASETS" in line


def test_a_batch_equals_its_images_alone(tiny_config):
    model = load_model(load_config(tiny_config, [f"{ADAPTER}.L_M", 4]))
    inputs = [
        {"image": image, "height": 50, "width": 70} for image in 255 * torch.rand(2, 3, 64, 90)
    ]
    for together, item in zip(model(inputs), inputs, strict=True):
        (alone,) = model([item])
        close(together["sem_seg"], alone["sem_seg"], 1e-3)
        close(together["instances"].scores, alone["instances"].scores, 1e-3)


def test_the_lazy_config_serves_detectron2s_benchmark(tiny_config, caplog):
    cfg = LazyConfig.load(str(ROOT / "configs/benchmark.py"))
    spans = f"{ADAPTER}.MORE_SPANS=[{{STAGE:2,L_M:1}}]"
    overrides = [f"yaml={tiny_config}", f"{ADAPTER}.L_M=2", spans, "TEST.MAX_IMAGES=2"]
    cfg = LazyConfig.apply_overrides(cfg, overrides)
    batches = list(islice(instantiate(cfg.dataloader.test), 100))
    assert len(batches) >= 5 and cfg.train.device == "cpu"
    options = [f"{ADAPTER}.L_M", 2, f"{ADAPTER}.MORE_SPANS", [{"STAGE": 2, "L_M": 1}]]
    expected = load_model(load_config(tiny_config, options))(batches[0])
    with caplog.at_level("INFO", "detectron2"):  # the script's own log
        model = instantiate(cfg.model)
    close(model(batches[0])[0]["sem_seg"], expected[0]["sem_seg"], 0)
    (line,) = (record.message for record in caplog.records if record.name == "detectron2")
    assert "stage 3, L_b 0, L_m 2" in line and "stage 2, L_b 0, L_m 1" in line
    assert line.endswith("fp32")


def benchmark(config, folder, *options):
    path = folder / "benchmark.json"
    cli.main(
        ["benchmark", "--config", str(config), "--repeats", "1", "--json", str(path), *options]
    )
    return json.loads(path.read_text())["results"]


def test_benchmark_counts_the_backbones_flops(tiny_config, tmp_path):
    options = ["--size", "128", f"{ADAPTER}.L_M", "4", "MODEL.WEIGHTS", "absent.pth"]
    unreduced, reduced = benchmark(tiny_config, tmp_path, *options)
    expected = 32 * 32 * 16 * (48 + 5)
    for stage, depth in enumerate([2, 2, 4, 2]):
        tokens, width = (32 >> stage) ** 2, 16 << stage
        expected += depth * tokens * width * (12 * width + 2 * 16 + 2 * 5) + 5 * tokens * width
        expected += (stage < 3) * tokens * width * (2 * width + 5)
    assert unreduced["gflops_per_image"] == pytest.approx(expected / 1e9)
    assert reduced["gflops_per_image"] < unreduced["gflops_per_image"]
    assert unreduced["reduction_share"] == 0 < reduced["reduction_share"] < 1
    assert unreduced["peak_bytes"] > 32 * 32 * 64 * 4


def test_benchmark_says_when_nothing_is_gained(tiny_config, tmp_path, capsys):
    options = [f"{ADAPTER}.L_M", "1", f"{ADAPTER}.R_H", "0", f"{ADAPTER}.R_W", "0"]
    benchmark(tiny_config, tmp_path, "--scope", "model", "--size", "64x96", *options)
    assert "gains nothing" in capsys.readouterr().out
