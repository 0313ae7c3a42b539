"""`compare` and `reproduce`, end to end on tiny models. Times come from a fake clock."""

import csv
import errno
import json
import logging
import re
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from tests.support import fake_time, hub_models
from tests.support.helpers import command, spans_from_config
from token_adapter.cli import console, reproduce
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.evaluation.scores import SCORES
from token_adapter.d2.modeling.build import build_untrained
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.study.examples import Study
from token_adapter.d2.study.grids import parse_grid
from token_adapter.errors import InputError
from token_adapter.measure import timer
from token_adapter.ops import backend
from token_adapter.patch.forwards import spans_in
from token_adapter.sample.dataset import CATEGORIES
from token_adapter.study.trial import Candidate, Trial

ADAPTER = "MODEL.TOKEN_ADAPTER"
modelled_time = fake_time.modelled_time


def compared(folder, *words):
    command("compare", *words, "--output", folder)
    return json.loads((folder / "compare.json").read_text())["results"]


def assert_report_repeats(path):
    """`report` gets the command's own table out of its CSV file, whose figures have six digits."""
    command("report", path, "--output", path.parent / "again")
    first, second = (
        re.split(r"(\d+\.\d+)", file.read_text())
        for file in (path.with_suffix(".tex"), path.parent / "again/table.tex")
    )
    assert first[::2] == second[::2] and r"$\pm$" in "".join(first)
    assert [*map(float, first[1::2])] == pytest.approx([*map(float, second[1::2])], abs=0.011)


def test_only_the_run_is_timed_and_the_speed_up_is_the_median_ratio(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timer, "clock", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    def candidate(name, seconds):
        times = iter([500, *seconds])  # the first pass is the warm-up
        return Candidate(name, lambda _: spend(next(times)), lambda _: spend(70))

    candidates = [candidate("usual", [4, 8, 6, 12, 9]), candidate("fast", [2, 2, 2, 12, 1])]
    usual, fast = Trial().run(candidates, range(5))
    assert (usual.seconds, usual.speed_up) == (8, (1, 1, 1))
    assert (fast.seconds, fast.speed_up) == (2, (3, 2, 4))


def test_a_method_from_outside_is_compared_on_timm_without_detectron2():
    script = """
import sys
sys.modules.update(dict.fromkeys(["detectron2", "pycocotools", "fvcore", "matplotlib"]))
import timm, torch, token_adapter
from token_adapter import study

def in_runs(tokens, site):
    batch, count, _ = tokens.shape
    runs = torch.arange(count) * site.kept // count
    leaders = torch.searchsorted(runs, runs).expand(batch, -1)
    return token_adapter.merge(tokens, site, token_adapter.Groups.from_leaders(leaders, site.kept))

token_adapter.register_method("runs", in_runs)
torch.manual_seed(0)
model = timm.models.VisionTransformer(32, 4, embed_dim=16, depth=3, num_heads=2).eval()
error = study.mean_of("error", lambda output, truth: (output - truth).norm() / truth.norm())
settings = [{"method": "runs", "l_m": 3, "r": r} for r in (0, 0.6)]
images = torch.randn(8, 1, 3, 32, 32)
before = model(images[0])
call = lambda model, image: model.forward_features(image)
_, kept, reduced = study.compare(model, images, settings, [error], call=call)
assert kept.scores["error"].score < 1e-5 and reduced.scores["error"].low > 0.01, (kept, reduced)
assert torch.equal(model(images[0]), before)
print(reduced.family)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "runs\n", run.stderr


@pytest.mark.parametrize("config", ["tiny_config", "tiny_segmenter"])
def test_compare_without_labels(config, request, scenes, tmp_path, modelled_time):
    arguments = [scenes / "images", "--config", request.getfixturevalue(config), "--limit", 2]
    arguments += ["--setting", "method=adaptive, L_M=4, R=0,0.5", "--threshold", 0, "--no-gflops"]
    plain, none_removed, reduced, control = compared(tmp_path, *arguments)
    assert (plain["feature_error"], plain["speed_up"]) == (0, 1)
    assert plain["scores"]["mIoU"]["score"] == 100 > 99 > reduced["scores"]["mIoU"]["score"]
    assert none_removed["feature_error"] < 1e-3 and none_removed["agreement"] > 0.99
    assert reduced["feature_error"] > 0.05 and reduced["agreement"] < 0.99
    assert reduced["speed_up"] == pytest.approx(2.5) == pytest.approx(control["speed_up"], rel=0.04)
    assert reduced["control"] == control["setting"] == f"input x {control['input_scale']}"
    lead = reduced["scores"]["mIoU"]["score"] - control["scores"]["mIoU"]["score"]
    assert reduced["over_control"]["mIoU"]["change"] == pytest.approx(lead)
    assert "feature error" not in (tmp_path / "compare.md").read_text()
    row = [*csv.DictReader((tmp_path / "compare.csv").open())][2]  # two images tell nothing
    assert row["mIoU within noise"] == "unknown"
    assert reduced["scores"]["mIoU"]["within_noise"] is None
    assert Image.open(tmp_path / "compare.png").width > 500
    assert (tmp_path / "compare.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open(tmp_path / "compare.worst.jpg").width > 300
    if "objects" in reduced:
        assert plain["objects"]["lost"] == plain["objects"]["gained"] == 0
        assert (
            reduced["objects"]["lost"]
            == sum(one["lost"] for one in reduced["objects"]["by_class"])
            > 0
        )


def check_against_evaluation(result, cfg):
    expected = Evaluation(cfg, "tiny_scenes").run(load_model(cfg))
    assert len(result["scores"]) == sum(task in expected for task, _ in SCORES.values())
    for name, own in result["scores"].items():
        task, key = SCORES[name]
        assert result[task][key] == expected[task][key] == pytest.approx(own["score"], abs=1e-3)


def test_compare_with_labels_scores_as_train_net_does(trained_config, tmp_path):
    whole = tmp_path / "whole.yaml"
    whole.write_text(f"_BASE_: {trained_config}\nMODEL: {{TOKEN_ADAPTER: {{L_M: 3}}}}")
    settings = ["--setting", whole, "--setting", "PRECISION=bf16", "--setting", "SCALE=0.4"]
    results = compared(tmp_path, "--config", trained_config, "--limit", 4, *settings, "--no-gflops")
    changes = [f"{ADAPTER}.L_M", 3], ["MODEL.PRECISION", "bf16"], ["INPUT.SCALE_TEST", 0.4]
    for result, change in zip(results[1:], changes, strict=True):
        check_against_evaluation(
            result, load_config(trained_config, [*change, "TEST.MAX_IMAGES", 4])
        )
        assert result["sem_seg"]["mIoU"] != results[0]["sem_seg"]["mIoU"]
    smaller, row = (
        results[3]["scores"]["mIoU"],
        [*csv.DictReader((tmp_path / "compare.csv").open())][3],
    )
    assert smaller["change"] == pytest.approx(smaller["score"] - results[0]["sem_seg"]["mIoU"])
    assert smaller["low"] < smaller["change"] < smaller["high"]
    assert float(row["mIoU low"]) == pytest.approx(smaller["low"], rel=1e-4)
    assert_report_repeats(tmp_path / "compare.csv")
    heading, body = (tmp_path / "compare.tex").read_text().split(r"\toprule")[1].split(r"\midrule")
    assert "speed-up" in heading and "SCALE" not in heading
    names = [row.partition(" &")[0].strip() for row in body.split(r"\addlinespace[2pt]")]
    assert names[0::2] == ["unreduced", "bf16"] and names[3] == r"input $\times$ 0.4"


def test_a_setting_may_undo_the_configs_precision_and_scale(trained_config, tmp_path):
    words = ["--config", trained_config, "--limit", 2, "--no-gflops", "--no-control"]
    words += ["MODEL.PRECISION", "bf16", "INPUT.SCALE_TEST", 0.5]
    _, undone = compared(tmp_path, *words, "--setting", "PRECISION=fp32,INPUT.SCALE_TEST=1")
    check_against_evaluation(undone, load_config(trained_config, ["TEST.MAX_IMAGES", 2]))


def test_the_usual_settings_of_a_backbone(tiny_config, scenes, tmp_path, modelled_time):
    arguments = [scenes / "images/000000.png", "--config", tiny_config, "--scope", "backbone"]
    results = compared(tmp_path, *arguments, "--no-gflops")
    families = {"unreduced", "paper", "lines", "adaptive", "encoder", "smaller input"}
    assert {result["family"] for result in results} >= families
    assert "feature error" in (tmp_path / "compare.md").read_text()
    (tmp_path / "compare.csv").write_text("my notes")
    with pytest.raises(SystemExit, match=r"compare\.csv is not as this program wrote it"):
        compared(tmp_path, *arguments)


@pytest.mark.parametrize("write", [hub_models.write_owl, hub_models.write_sam])
def test_hub_models_beside_a_peer(write, scenes, tmp_path):
    config, data = write(tmp_path), ["DATASETS.TEST", ["tiny_scenes"], "TEST.MAX_IMAGES", 2]
    settings = [
        "--setting",
        "METHOD=adaptive,L_B=1,L_A=0,R=0.5",
        "--peer",
        "tests.support.helpers:unchanged",
    ]
    plain, reduced, peer = compared(tmp_path, "--config", config, *settings, "--no-control", *data)
    assert peer["setting"] == "unchanged" and peer["scores"] == plain["scores"]
    assert 0 < reduced["gflops"] < plain["gflops"]
    keys = [w for k, v in reduced["TOKEN_ADAPTER"].items() for w in (f"{ADAPTER}.{k}", v)]
    check_against_evaluation(reduced, load_config(config, [*data, *keys]))


def test_a_compiled_model_is_built_once_for_each_setting(
    tiny_config, scenes, tmp_path, monkeypatch
):
    graphs, compile_ = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=counting, **k))
    arguments = [scenes / "images", "--config", tiny_config, "--scope", "backbone"]
    arguments += ["--setting", "METHOD=lines,L_M=1", "--no-control", "--no-gflops", "--limit", 3]
    small = ["MODEL.WEIGHTS", "", "MODEL.BACKBONE.WEIGHTS", tmp_path / "swin.pth"]
    small += ["MODEL.SWIN.DEPTHS", [1, 1, 1, 1], "INPUT.MAX_SIZE_TEST", 64, "TEST.PAD_MULTIPLE", 64]
    torch.save(build_untrained(load_config(tiny_config, small)).backbone.state_dict(), small[3])
    compared(tmp_path, *arguments, *small, "MODEL.COMPILE", True)
    assert len(graphs) == 2


def test_grids(tiny_config, tmp_path):
    cfg, path = load_config(tiny_config), tmp_path / "lr=0.1,b=2.yaml"
    path.write_text(f"_BASE_: {tiny_config}\nMODEL: {{TOKEN_ADAPTER: {{L_M: 3}}}}")

    def spans(text):
        return [spans_from_config(config)[0] for config, _ in parse_grid(cfg, text, lambda _: 18)]

    assert [span.l_m for span in spans(str(path))] == [3]
    assert [span.l_m for span in spans("L_M=2:6:2")] == [2, 4, 6]
    assert [span.r[1] for span in spans("L_M=1,R=0.1:0.3:0.1")] == [0.1, 0.2, 0.3]
    found = [(s.method, s.l_b, s.l_m) for s in spans("METHOD=lines,paper,L_M=2:3,L_A=1")]
    assert found == [("lines", 15, 2), ("lines", 14, 3), ("paper", 15, 2), ("paper", 14, 3)]
    ((more, _),) = parse_grid(
        cfg, "L_M=1,MORE_SPANS=[{STAGE: 2, L_M: 1}],PRECISION=INT8", lambda _: 18
    )
    assert len(spans_from_config(more)) == 2 and more.MODEL.PRECISION == "int8"
    grid = parse_grid(cfg, "L_M=1,RP_H=0.5,1,ZOOM=false,INPUT.MIN_SIZE_TEST=48", lambda _: 18)
    assert [note for _, note in grid] == [f"RP_H {rp}; INPUT.MIN_SIZE_TEST 48" for rp in (0.5, 1)]
    for bad in ("L_M=6:2", "L_M=1:3:0", "L_M=1:2:3:4", "L_M=", "L_M=1,L_M=2", "L_A=0", "SCALE=x"):
        with pytest.raises(InputError):
            parse_grid(cfg, bad, lambda _: 18)


def test_one_grid_spans_stages_of_different_depths(tiny_config, scenes, tmp_path):
    words = [scenes / "images/000000.png", "--config", tiny_config, "--no-control", "--no-gflops"]
    compared(tmp_path, *words, "--setting", "STAGE=2:3,L_B=0,3,L_A=0", "--setting", "DEC_LAYERS=1")
    rows = list(csv.DictReader((tmp_path / "compare.csv").open()))
    spans = ["".join(row[key] for key in ("STAGE", "L_B", "L_M", "L_A")) for row in rows]
    assert spans == ["0", "2020", "3040", "3310", "0"] and rows[4]["setting"] == "decoder layer 1"
    assert len(list(tmp_path.glob("compare.*.png"))) == 4
    assert "paper, stage 3, $L_b$ 3, $L_m$ 1" in (tmp_path / "compare.tex").read_text()
    with pytest.raises(SystemExit, match="of 2 blocks"):
        compared(tmp_path, *words, "--setting", "STAGE=1:2,L_B=3,L_A=0")


@pytest.mark.parametrize("name", ["compare", "tune"])
def test_a_truncated_photo_and_one_without_memory_are_named_and_the_rest_are_scored(
    name, tiny_config, scenes, tmp_path, monkeypatch, capsys, modelled_time
):
    copy = shutil.copytree(scenes, tmp_path / "scenes")
    photo = copy / "images/000000.png"
    photo.write_bytes(photo.read_bytes()[:2000])
    kind = type(load_model(load_config(tiny_config)))
    launch = kind.launch

    def without_memory(model, batch, threshold):
        if batch[0]["image_id"] == 3 and "scale" in batch[0]:  # the baseline has enough
            raise MemoryError
        return launch(model, batch, threshold)

    monkeypatch.setattr(kind, "launch", without_memory)
    words = ["--config", tiny_config, "DATASETS.TEST_FILES.IMAGES", copy / "images"]
    words += ["DATASETS.TEST_FILES.INSTANCES", copy / "instances.json"]
    wishes = {
        "compare": ["--setting", "SCALE=0.5", "--no-gflops", "--output", tmp_path],
        "tune": ["--speedup", 1.5, "--search", "size", "--output", tmp_path / "tune.yaml"],
    }
    with pytest.raises(SystemExit, match="2 files were skipped"):
        command(name, *words, *wishes[name])
    assert re.findall(r"skipped: .*(\d)\.png", capsys.readouterr().err) in (["0", "3"], ["3", "0"])
    report = json.loads((tmp_path / f"{name}.json").read_text())
    if name == "compare":
        assert [row["images"] for row in report["results"]] == [3, 3]
    else:
        assert report["confirmed"]["images"] + report["search"][-1]["images"] == 3


def test_a_photo_without_memory_in_a_studys_calibration_fails_the_command(tiny_config, monkeypatch):
    study = Study(load_config(tiny_config), limit=2)
    kind, examples = type(study.model), [study.examples[0], study.examples[1]]
    importance = kind.importance

    def without_memory(model, item):
        if item["file_name"] == examples[0].item["file_name"]:
            raise MemoryError
        return importance(model, item) + 1

    monkeypatch.setattr(kind, "importance", without_memory)
    study.variants.calibrate(examples, 3)
    assert study.variants.calibration.photos == 1
    with pytest.raises(InputError, match="1 file was skipped"):
        study.skipped.check()


def test_a_full_disk_under_the_log_is_one_line(tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        pytest.raises(SystemExit, match=r"No space left on device.*log\.txt"),
        console.short_errors(),
        console.logging_to(tmp_path / "log.txt"),
    ):
        monkeypatch.setattr(logging.FileHandler, "flush", full)
        logging.getLogger("token_adapter").info("a line")
    assert not capsys.readouterr().err


def test_reproduce_resumes_and_prints_the_published_figures(
    trained_config, tmp_path, monkeypatch, capsys, modelled_time
):
    suite = {**reproduce.SUITES["panoptic"], "config": trained_config}
    monkeypatch.setitem(reproduce.SUITES, "panoptic", suite | {"settings": suite["settings"][:2]})
    kind = type(load_model(load_config(trained_config)))
    passes, launch = [], kind.launch

    def stop_once(model, inputs, threshold):
        passes.append(inputs[0]["image_id"])
        if len(passes) == 6:
            raise KeyboardInterrupt
        return launch(model, inputs, threshold)

    monkeypatch.setattr(kind, "launch", stop_once)
    now, clock = [0.0], timer.clock
    monkeypatch.setattr(timer, "clock", lambda: clock() + now[0])

    def timed_part(_, model):
        def run(images):
            now[0] += 1 / (1 + len(spans_in(model.modules())))

        return run

    monkeypatch.setattr(reproduce, "published_part", timed_part)
    arguments = ["reproduce", "--suite", "panoptic", "--limit", 4, "--size", 64, "--output"]
    with pytest.raises(SystemExit):
        command(*arguments, tmp_path / "resumed")
    for _ in range(2):
        command(*arguments, tmp_path / "resumed")
    assert passes == [0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 2, 2, 3, 3]  # each run warms up once
    assert "; published 55.91)" in capsys.readouterr().out
    command(*arguments, tmp_path / "whole")
    resumed, whole = (
        json.loads((tmp_path / n / "reproduce.json").read_text()) for n in ("resumed", "whole")
    )
    for key in ("bbox", "segm", "panoptic_seg", "sem_seg", "scores"):
        assert [result[key] for result in resumed] == [result[key] for result in whole]
    assert whole[1]["whole model speed-up"] == pytest.approx(1 / (1 - 0.51 / 5))
    plain, reduced = csv.DictReader((tmp_path / "whole/reproduce.csv").open())
    keys = "STAGE", "L_B", "L_M", "L_A", "im/s", "ratio", "paper's ratio", "published im/s"
    assert [reduced[key] for key in keys] == ["1", "1", "1", "0", "2", "1", "1", "6.31"]
    assert plain["ratio"] == "0.5" and float(plain["GFLOPs"]) > float(reduced["GFLOPs"])
    assert float(reduced["mIoU"]) == pytest.approx(whole[1]["sem_seg"]["mIoU"], abs=1e-3)
    assert f" {float(reduced['mIoU']):.2f} &" in (tmp_path / "whole/reproduce.tex").read_text()
    assert len(list(tmp_path.glob("whole/reproduce.panoptic.*.pdf"))) == 4
    assert whole[1]["scores"]["mIoU"]["low"] < whole[1]["scores"]["mIoU"]["high"]
    assert_report_repeats(tmp_path / "whole/reproduce.csv")


def test_each_row_has_its_own_operations(tiny_config, scenes, tmp_path, monkeypatch):
    seen, normalise = [], MetaArch.normalise

    def watched(model, image):
        seen.append(backend.is_plain())
        return normalise(model, image)

    monkeypatch.setattr(MetaArch, "normalise", watched)
    arguments = [scenes / "images/000000.png", "--config", tiny_config, "--scope", "backbone"]
    compared(tmp_path, *arguments, "--setting", "MODEL.OPS=pytorch", "--no-control", "--no-gflops")
    assert seen == [False, False, True, True] and not backend.is_plain()


@pytest.mark.parametrize("with_labels", [False, True])
def test_a_setting_with_its_classes_in_another_order_is_refused(
    tiny_config, scenes, tmp_path, with_labels
):
    other = tmp_path / "other.yaml"
    other.write_text(f"_BASE_: {tiny_config}\nMODEL: {{CLASSES: {json.dumps(CATEGORIES[::-1])}}}")
    photos = [] if with_labels else [scenes / "images"]
    with pytest.raises(SystemExit, match="other classes than the config, or another order"):
        compared(tmp_path, *photos, "--config", tiny_config, "--setting", other)
