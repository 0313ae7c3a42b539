"""`predict`: resuming, other people's files, odd photos and videos."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from token_adapter import cli
from token_adapter.d2 import Predictor
from token_adapter.io.overlay import Overlay, colour
from token_adapter.io.videos import Video, write_video


def predict(config, output, *words):
    options = ["--config", config, "--output", output, "--threshold", 0.05]
    cli.main(list(map(str, ["predict", *options, *words])))


def contents(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture
def photos(scenes, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(3):
        Image.open(scenes / f"images/00000{index}.png").resize((81, 60)).save(
            tmp_path / f"photos/{index}.png"
        )
    return tmp_path / "photos"


@pytest.fixture
def passes(monkeypatch):
    """Lists the pictures that the model ran on. It stops at one named `stop.png` the first time."""
    seen, find = [], Predictor.find

    def counted(self, pixels, threshold, name):
        seen.append(str(name).rpartition("/")[2])
        if seen.count("stop.png") == 1 and seen[-1] == "stop.png":
            raise KeyboardInterrupt
        return find(self, pixels, threshold, name)

    monkeypatch.setattr(Predictor, "find", counted)
    return seen


@pytest.mark.parametrize("changes", ["photo", "setting"])
def test_a_resumed_run_equals_a_fresh_one(tiny_config, photos, passes, tmp_path, changes):
    predict(tiny_config, tmp_path / "resumed", photos, "INPUT.SCALE_TEST", 0.5)
    earlier = contents(tmp_path / "resumed")
    (photos / "2.png").rename(photos / "stop.png")
    with pytest.raises(SystemExit):
        predict(tiny_config, tmp_path / "resumed", photos)
    assert earlier.items() < contents(tmp_path / "resumed").items()

    passes[:] = ["stop.png"]
    options = ["MODEL.TOKEN_ADAPTER.L_M", 2] if changes == "setting" else []
    Image.open(photos / "1.png").rotate(180).save(photos / "1.png")
    predict(tiny_config, tmp_path / "resumed", photos, *options)
    assert passes[1:] == ["0.png"] * bool(options) + ["1.png", "stop.png"]
    predict(tiny_config, tmp_path / "fresh", photos, *options)
    resumed = {k: v for k, v in contents(tmp_path / "resumed").items() if k.stem != "2"}
    assert resumed == contents(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["instances.json", "panoptic/1.png", "overlays/2.jpg"])
def test_a_foreign_file_stops_it_before_any_work(tiny_config, photos, passes, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("labels")
    with pytest.raises(SystemExit, match="not replaced"):
        predict(tiny_config, tmp_path, photos)
    assert (tmp_path / name).read_text() == "labels" and not passes


@pytest.mark.parametrize("model", ["tiny_config", "tiny_segmenter"])
def test_long_names_and_strips(model, request, photos, tmp_path):
    shutil.copy(photos / "0.png", photos / f"{'é' * 125}.png")
    Image.new("RGB", (20000, 1), "red").save(photos / "strip.png")
    predict(request.getfixturevalue(model), tmp_path / "out", photos)
    assert len(list(tmp_path.glob("out/overlays/*.jpg"))) == 5
    assert Image.open(tmp_path / "out/overlays/strip.jpg").size == (20000, 1)


def test_outputs_that_are_not_finite_stop_it(tiny_config, photos, tmp_path):
    stored = torch.load(tiny_config.with_suffix(".pth"))
    stored["model"]["backbone.patch_embed.proj.weight"].fill_(1e34)
    torch.save(stored, tmp_path / "huge.pth")
    with pytest.raises(SystemExit, match=r"0\.png are not finite, with MODEL\.PRECISION fp32"):
        predict(tiny_config, tmp_path / "out", photos, "MODEL.WEIGHTS", tmp_path / "huge.pth")
    assert not (tmp_path / "out/instances.json").exists()


def test_videos(tiny_config, photos, tmp_path, capfd):
    write_video(tmp_path / "whole.avi", [*map(Path.read_bytes, sorted(photos.iterdir()))] * 4, 12)
    data = (tmp_path / "whole.avi").read_bytes()
    start = data.index(b"movi")
    (tmp_path / "cut.avi").write_bytes(data[: (start + len(data)) // 2])
    (tmp_path / "bad.mp4").write_bytes(data[100:900])
    frames = list(Video(tmp_path / "whole.avi"))
    assert np.abs(frames[1][:, :81] - np.array(Image.open(photos / "1.png"), int)).mean() < 12

    with pytest.raises(SystemExit, match="2 of 3 files were skipped or cut short"):
        predict(tiny_config, tmp_path / "out", *sorted(tmp_path.glob("*.*")))
    errors = capfd.readouterr().err
    assert "cannot decode the video" in errors and "of 12 frames" in errors
    written = json.loads((tmp_path / "out/instances.json").read_text())
    kept = len(written["images"]) - 12
    assert 0 < kept == len(list(Video(tmp_path / "out/overlays/cut.mp4"))) < 12
    assert Video(tmp_path / "out/overlays/whole.mp4").rate == 12
    last = written["images"][-1]
    scores = [entry["score"] for entry in written["annotations"] if entry["image_id"] == last["id"]]
    expected = Predictor(tiny_config)(frames[last["frame_index"]], 0.05)["instances"].scores
    assert scores and sorted(scores, reverse=True) == pytest.approx(expected.tolist())


def test_boxes_and_masks_are_drawn_where_they_lie():
    overlay, mask = Overlay(np.zeros((300, 2400, 3), np.uint8), 2400), np.zeros((300, 2400), bool)
    mask[100:200, 2100:2300] = True
    overlay.add(mask, 3, "", is_thing=True)
    overlay.add_box([2050, 50, 2350, 250], 3, "cat")
    pixels = np.array(overlay.draw())
    assert (pixels[150, 2200] == colour(3) // 2).all() and (pixels[249, 2200] == colour(3)).all()
    assert not pixels[:, :2000].any()
