"""The commands, end to end on tiny models."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from tests.support.helpers import close, command
from token_adapter.d2 import load_config, load_model
from token_adapter.io.photos import read_photo, read_segment_ids
from token_adapter.patch.forwards import token_map
from token_adapter.reduction.paper import NORMAL

ADAPTER = "MODEL.TOKEN_ADAPTER"


@pytest.fixture(params=["tiny_config", "tiny_segmenter"])
def any_config(request):
    return request.getfixturevalue(request.param)


def test_predict_agrees_with_the_model_and_obeys_the_threshold(trained_config, scenes, tmp_path):
    photo, model = scenes / "images/000000.png", load_model(load_config(trained_config))
    (expected,) = model([model.prepare(read_photo(photo))])
    scores = expected["instances"].scores.sort().values
    threshold = float(scores[-4:-2].mean())
    command(
        "predict", photo, "--config", trained_config, "--output", tmp_path, "--threshold", threshold
    )

    found = COCO(tmp_path / "instances.json")
    ranked = sorted(found.anns.values(), key=lambda entry: entry["score"])
    close(torch.tensor([entry["score"] for entry in ranked]), scores[-3:])
    best = expected["instances"][int(expected["instances"].scores.argmax())]
    assert ranked[-1]["category_id"] == best.pred_classes + 1
    assert (found.annToMask(ranked[-1]) != best.pred_masks[0].numpy()).sum() < 3
    assert (
        read_segment_ids(tmp_path / "panoptic/000000.png") == expected["panoptic_seg"][0].numpy()
    ).all()
    regions, labels = COCO(tmp_path / "semantic.json"), expected["sem_seg"].argmax(dim=0).numpy()
    assert (
        sum(regions.annToMask(a) * a["category_id"] for a in regions.anns.values()) == labels + 1
    ).all()


def test_predict_reports_a_bad_file_and_goes_on(any_config, scenes, tmp_path, capsys):
    good = (scenes / "images/000000.png").read_bytes()
    for name, contents in {
        "a.png": good,
        "b.png": good[:999],
        "café/A.PNG": good,
        "x.txt": b"",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(contents)
    for _ in range(2):  # the second run must not take the first one's overlays for photos
        with pytest.raises(SystemExit, match="1 of 3 files were skipped"):
            command("predict", tmp_path, "--config", any_config, "--output", tmp_path / "out")
    assert "b.png" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/overlays/*.jpg"))) == 2
    assert len(json.loads((tmp_path / "out/semantic.json").read_text())["images"]) == 2


@pytest.mark.parametrize("method", ["paper", "lines", "adaptive"])
def test_the_token_map_removes_what_the_method_does(any_config, method):
    options = [
        f"{ADAPTER}.METHOD",
        method,
        f"{ADAPTER}.L_M",
        2,
        f"{ADAPTER}.R_H",
        0.5,
        f"{ADAPTER}.R_W",
        0,
    ]
    model = load_model(load_config(any_config, options))
    groups, kinds = token_map(model, lambda: model.feature_maps(torch.randn(1, 3, 128, 192)))
    assert (kinds == NORMAL).sum() == len(groups.unique()) == kinds.numel() // 2
    assert len(groups[kinds != NORMAL].unique()) == kinds.numel() // 2


def test_visualize_draws_a_row_per_ratio(any_config, scenes, tmp_path):
    arguments = ["visualize", scenes / "images/000001.png", "--config", any_config, "--output"]
    command(*arguments, tmp_path / "one.png", "--ratio", "0.3")
    command(*arguments, tmp_path / "two.png", "--ratio", "0.3", "--ratio", "0,0.6", "SEED", 0)
    one, two = (np.asarray(Image.open(tmp_path / name)) for name in ("one.png", "two.png"))
    assert (two[: len(one)] == one).all() and (two[len(one) :] != one).any()


def test_a_backbone_alone_gets_the_token_panels(tiny_config, scenes, tmp_path):
    weights = torch.load(tiny_config.with_suffix(".pth"))["model"]
    own = {k.removeprefix("backbone."): v for k, v in weights.items() if k.startswith("backbone.")}
    torch.save(own, tmp_path / "swin.pth")
    arguments = [
        "visualize",
        scenes / "images/000001.png",
        "--config",
        tiny_config,
        "--ratio",
        "0.3",
    ]
    command(*arguments, "--output", tmp_path / "whole.png")
    alone = ["MODEL.WEIGHTS", "", "MODEL.BACKBONE.WEIGHTS", tmp_path / "swin.pth"]
    command(*arguments, "--output", tmp_path / "alone.png", *alone)
    whole, alone = (np.asarray(Image.open(tmp_path / name)) for name in ("whole.png", "alone.png"))
    assert alone.shape[1] < whole.shape[1] and (whole[:, : alone.shape[1]] == alone).all()


def test_export_checks_the_whole_network(any_config, tmp_path, capsys):
    options = [f"{ADAPTER}.METHOD", "lines", f"{ADAPTER}.L_M", 1]
    arguments = [
        "export",
        "--config",
        any_config,
        "--size",
        "64x96",
        "--output",
        tmp_path / "m.onnx",
    ]
    with pytest.raises(SystemExit, match="onnxruntime has no bf16"):
        command(*arguments, "MODEL.PRECISION", "bf16")
    command(*arguments, *options, "MODEL.CUDA_GRAPHS", True)
    assert "logits: relative error" in capsys.readouterr().out and (tmp_path / "m.onnx").exists()


def test_benchmark_follows_the_paper_for_segmenter(tiny_segmenter, tmp_path):
    command(
        "benchmark",
        "--config",
        tiny_segmenter,
        "--repeats",
        1,
        "OUTPUT_DIR",
        tmp_path,
        f"{ADAPTER}.L_M",
        4,
    )
    report = json.loads((tmp_path / "benchmark.json").read_text())
    assert (report["scope"], report["size"]) == ("model", [48, 48])
    assert report["results"][1]["gflops_per_image"] < report["results"][0]["gflops_per_image"]


def test_the_demo_shows_a_trained_model(tmp_path, capsys, monkeypatch):
    """Downloads Swin-B."""
    monkeypatch.setattr("token_adapter.d2.study.ablation.count_gflops", lambda *_: 1.0)  # slow
    command("demo", "--output", tmp_path, "TEST.MAX_IMAGES", 4)
    unreduced, *reduced = json.loads((tmp_path / "results.json").read_text())
    assert unreduced["segm"]["AP"] > 45 and unreduced["panoptic_seg"]["PQ"] > 60
    # Four scenes are too few for AP to rank the settings, but PQ shows the damage.
    assert min(r["panoptic_seg"]["PQ"] for r in reduced) < unreduced["panoptic_seg"]["PQ"] - 1
    assert "synthetic" in capsys.readouterr().out and (tmp_path / "side_by_side.png").exists()
