"""Batches, overlap and fp16's overflows change no result."""

import csv
import json
from zipfile import ZipFile

import pytest
import torch
from detectron2.structures import Instances
from PIL import Image

from tests.support import fake_time
from tests.support.helpers import METHODS, close, command, evaluate
from token_adapter.d2 import Predictor, load_config, load_model
from token_adapter.d2.data.coco_format import register_coco_format
from token_adapter.d2.data.own_data import scene_files
from token_adapter.d2.evaluation.scores import headline_scores
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.sample.dataset import CATEGORIES, write_scenes

ADAPTER, BATCH = "MODEL.TOKEN_ADAPTER", "TEST.IMS_PER_BATCH"
modelled_time = fake_time.modelled_time


@pytest.fixture(scope="module")
def more_scenes(tmp_path_factory):
    """The five that the tiny model was fitted to, and nine more."""
    write_scenes(folder := tmp_path_factory.mktemp("more") / "scenes", seed=7, count=14)
    register_coco_format("more_scenes", scene_files(folder), CATEGORIES)
    return folder


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that is padded, which all its images must have alone too."""
    seen, preprocess = [], MetaArch.preprocess

    def watched(model, batch):
        images = preprocess(model, batch)
        for item in batch:
            assert preprocess(model, [item]).tensor.shape[2:] == images.tensor.shape[2:]
        seen.append(len(batch))
        return images

    monkeypatch.setattr(MetaArch, "preprocess", watched)
    return seen


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())


def scores(config, folder, *options):
    return headline_scores(evaluate(config, folder, "DATASETS.TEST", ["more_scenes"], *options))


def reduction(method, config, photos, folder, *more):
    options = [f"{ADAPTER}.METHOD", method, f"{ADAPTER}.L_M", 3, f"{ADAPTER}.ENCODER_R", 0.5, *more]
    if method == "focus":
        path = folder / "calibration.safetensors"
        command("calibrate", photos, "--config", config, "--limit", 4, "--output", path)
        options += ["MODEL.CALIBRATION", path]
    return options


@pytest.mark.parametrize("method, precision", [("paper", "fp32"), ("lines", "int8")])
def test_batches_of_eight_change_no_score(
    method, precision, trained_config, more_scenes, tmp_path, batches, monkeypatch
):
    options = reduction(method, trained_config, more_scenes / "images", tmp_path)
    options += ["MODEL.PRECISION", precision]
    alone = scores(trained_config, tmp_path, *options)
    assert max(batches) == 1 and alone["mask AP"] > 1
    monkeypatch.setattr(MetaArch, "is_asynchronous", method == "paper")
    together = scores(trained_config, tmp_path, *options, BATCH, 8, "DATALOADER.NUM_WORKERS", 2)
    assert together == pytest.approx(alone, abs=0.05)
    assert max(batches) > 2 or (precision == "int8" and together == alone)  # it runs singly


@pytest.mark.parametrize("method", METHODS)
def test_nor_do_they_on_the_sample_model(method, more_scenes, tmp_path, batches):
    small = "INPUT.MIN_SIZE_TEST", 128, "TEST.MAX_IMAGES", 6, f"{ADAPTER}.L_B", 15
    options = reduction(method, "sample/panoptic", more_scenes / "images", tmp_path, *small)
    alone, together = (scores("sample/panoptic", tmp_path, *options, BATCH, n) for n in (1, 8))
    assert together == pytest.approx(alone, abs=0.05) and max(batches) > 1 and alone["PQ"] > 5


def test_a_list_of_mixed_sizes_gives_each_photo_its_own_result(trained_config, scenes, batches):
    photo = Image.open(scenes / "images/000000.png")
    photos = [photo.resize(size) for size in [(200, 100), (90, 160), (190, 100), (200, 100)] * 2]
    predict = Predictor(trained_config, [BATCH, 4])
    results = predict(photos, 0.05)
    assert batches == [4, 2, 2]
    for photo, result in zip(photos, results, strict=True):
        alone = predict(photo, 0.05)
        close(result["instances"].scores, alone["instances"].scores)
        close(result["instances"].pred_boxes.tensor, alone["instances"].pred_boxes.tensor, 1e-2)
        assert (result["labels"] != alone["labels"]).float().mean() < 1e-3
    joined = Instances.cat([results[0]["instances"], results[3]["instances"]])
    names, is_best = list(joined.pred_names), joined.scores == joined.scores[0]
    assert joined[is_best].pred_names == [names[0]] * 2 and json.dumps(joined.pred_ids)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_batch_that_memory_cannot_hold_is_halved(
    overlaps, trained_config, more_scenes, tmp_path, monkeypatch
):
    expected, preprocess, refused = scores(trained_config, tmp_path), MetaArch.preprocess, []

    def scarce(model, batch):
        if len(batch) > most:
            refused.append(len(batch))
            raise torch.OutOfMemoryError
        return preprocess(model, batch)

    monkeypatch.setattr(MetaArch, "preprocess", scarce)
    monkeypatch.setattr(MetaArch, "is_asynchronous", overlaps)
    most = 2
    assert scores(trained_config, tmp_path, BATCH, 8) == pytest.approx(expected, abs=0.05)
    assert refused
    most = 0
    with pytest.raises(SystemExit, match="3 files were skipped, so more_scenes has no scores"):
        scores(trained_config, tmp_path, BATCH, 8, "TEST.MAX_IMAGES", 3)


@pytest.mark.parametrize("batch", [1, 4])
def test_an_overflow_neither_ends_a_run_nor_changes_a_score(
    batch, trained_config, overflowing, scenes, tmp_path, monkeypatch, capsys, no_plots
):
    monkeypatch.setattr(MetaArch, "is_asynchronous", batch > 1)
    half = [*overflowing, "MODEL.PRECISION", "fp16", BATCH, batch]
    expected, found = (evaluate(trained_config, tmp_path, *own) for own in (overflowing, half))
    assert headline_scores(found) == headline_scores(expected)
    assert (found["fp16_overflows"], expected["fp16_overflows"]) == (5, 0)
    assert "5 images overflowed fp16" in capsys.readouterr().out
    photo = scenes / "images/000000.png"
    one, other = (Predictor(trained_config, own)(photo) for own in (overflowing, half))
    assert torch.equal(one["instances"].scores, other["instances"].scores)
    words = "--setting", "PRECISION=fp16", "--no-control", "--no-gflops", "--output", tmp_path / "c"
    command("compare", "--config", trained_config, *words, *overflowing, BATCH, batch)
    _, row = json.loads((tmp_path / "c/compare.json").read_text())["results"]
    assert headline_scores(row) == pytest.approx(headline_scores(expected), abs=0.05)


def test_compare_and_tune_run_in_batches(
    trained_config, more_scenes, tmp_path, batches, modelled_time, no_plots
):
    data, found = ["--config", trained_config, "DATASETS.TEST", ["more_scenes"]], []
    data += ["TEST.MAX_IMAGES", 6, "INPUT.MIN_SIZE_TEST", 64]
    for batch in (1, 8):
        words = (
            "--setting",
            "METHOD=lines,L_M=4",
            "--no-gflops",
            "--no-control",
            "--output",
            tmp_path,
        )
        command("compare", *words, *data, BATCH, batch)
        found.append(json.loads((tmp_path / "compare.json").read_text())["results"][1])
    assert headline_scores(found[1]) == pytest.approx(headline_scores(found[0]), abs=0.05)
    assert found[1]["speed_up"] == pytest.approx(found[0]["speed_up"]) and max(batches) > 1
    batches.clear()
    words = "--speedup", 1.5, "--search", "size", "--output", tmp_path / "tuned.yaml"
    command("tune", *words, *data, BATCH, 8)
    assert load_config(tmp_path / "tuned.yaml").INPUT.SCALE_TEST <= 0.82 and max(batches) > 1


def test_each_run_adds_its_row_even_after_a_spreadsheet_saved_the_table(tiny_config, tmp_path):
    span = f"{ADAPTER}.L_B", 1, f"{ADAPTER}.L_M", 2, f"{ADAPTER}.R_W", 0.5, "TEST.MAX_IMAGES", 1
    first, path = evaluate(tiny_config, tmp_path, *span), tmp_path / "runs.csv"
    (row,) = csv.DictReader(path.open())
    keys = "STAGE", "L_B", "L_M", "L_A", "R_H", "R_W", "RP_H", "RP_W", "PRECISION"
    assert [row[key] for key in keys] == ["3", "1", "2", "1", "0.3", "0.5", "0.9", "1", "fp32"]
    assert float(row["mIoU"]) == pytest.approx(first["sem_seg"]["mIoU"], abs=1e-4)
    assert float(row["im/s"]) == pytest.approx(1 / first["seconds_per_image"]["wall"], rel=1e-4)
    lines = ";".join(["notes", *reversed(row)]), ";".join(["mine", *reversed(row.values())])
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    evaluate(tiny_config, tmp_path, "TEST.MAX_IMAGES", 1)
    kept, added = csv.DictReader(path.open(encoding="utf-8-sig"), delimiter=";")
    assert kept == row | {"notes": "mine"} and (added["L_M"], added["notes"]) == ("0", "")
    assert float(added["GFLOPs"]) > float(kept["GFLOPs"])
    path.write_text("day,km\n")
    with pytest.raises(SystemExit, match=r"runs\.csv is not a table of this program's runs"):
        evaluate(tiny_config, tmp_path)


@torch.no_grad()
def test_an_earlier_decoder_layer_gives_what_a_shorter_decoder_does(tiny_config):
    key, images = "MODEL.MaskDINO.TEST.DEC_LAYERS", torch.randn(1, 3, 64, 64)
    early, whole = (load_model(load_config(tiny_config, [key, n])) for n in (1, 0))
    assert not torch.allclose(*(one.network()(images)["pred_logits"] for one in (early, whole)))
    del whole.sem_seg_head.predictor.decoder.layers[1]
    close(early.network()(images), whole.network()(images), 0)
    with pytest.raises(ValueError, match="DEC_LAYERS is 3, but the decoder has 2 layers"):
        load_model(load_config(tiny_config, [key, 3]))


def test_cocos_test_set_gets_archives_as_its_server_names_them(tiny_config, scenes, tmp_path):
    labels = json.loads((scenes / "instances.json").read_text())
    del labels["annotations"]
    (path := tmp_path / "image_info_test-dev2017.json").write_text(json.dumps(labels))
    files = "DATASETS.TEST_FILES.IMAGES", scenes / "images", "DATASETS.TEST_FILES.INSTANCES", path
    evaluate(tiny_config, tmp_path, *files, "TEST.MAX_IMAGES", 1)
    for kind, more in (("detections", []), ("panoptic", ["/000000.png"])):
        stem = f"{kind}_test-dev2017_tokenadapter_results"
        (archive,) = map(ZipFile, tmp_path.glob(f"inference/*/{stem}.zip"))
        assert archive.namelist() == [stem + end for end in (*more, ".json")]
        assert json.loads(archive.read(f"{stem}.json"))
