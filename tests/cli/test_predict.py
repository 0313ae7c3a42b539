"""`predict`: resuming, other people's files, odd photos and videos."""

import json
import resource
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.clips import played, shades, write_clip
from token_adapter import cli
from token_adapter.d2 import Predictor
from token_adapter.d2.modeling.build import free_memory
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.io.overlay import Overlay, colour
from token_adapter.io.photos import read_segment_ids
from token_adapter.io.videos import write_video
from token_adapter.metrics.ap import Objects
from token_adapter.metrics.pq import Segments
from token_adapter.projects.maskdino.meta_arch import TokenAdapterMaskDINO


def predict(config, output, *words):
    options = ["--config", config, "--output", output, "--threshold", 0.05]
    cli.main(list(map(str, ["predict", *options, *words])))


def contents(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def written(folder, name="instances.json"):
    return json.loads((folder / name).read_text())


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
    seen, launch = [], TokenAdapterMaskDINO.launch

    def counted(self, batch, threshold):
        for item in batch:
            seen.append(item["file_name"].rpartition("/")[2])
            if seen.count("stop.png") == 1 and seen[-1] == "stop.png":
                raise KeyboardInterrupt
            if seen[-1] == "huge.png":
                torch.empty(2**60, dtype=torch.uint8)
        return launch(self, batch, threshold)

    monkeypatch.setattr(TokenAdapterMaskDINO, "launch", counted)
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
    resumed = {k: v for k, v in contents(tmp_path / "resumed").items() if "earlier" not in k.parts}
    assert resumed == contents(tmp_path / "fresh")


def test_another_batch_size_goes_on_with_the_same_run(tiny_config, photos, passes, tmp_path):
    (photos / "2.png").rename(photos / "stop.png")
    with pytest.raises(SystemExit):
        predict(tiny_config, tmp_path / "out", photos)
    predict(tiny_config, tmp_path / "out", photos, "TEST.IMS_PER_BATCH", 4)
    assert passes == ["0.png", "1.png", "stop.png", "stop.png"]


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
    with pytest.raises(SystemExit, match=r"0\.png are not finite in fp32"):
        predict(tiny_config, tmp_path / "out", photos, "MODEL.WEIGHTS", tmp_path / "huge.pth")
    assert not (tmp_path / "out/instances.json").exists()


def test_a_folder_means_every_picture_in_it(tiny_config, photos, tmp_path, capsys):
    pages = [Image.open(photos / f"{index}.png") for index in range(3)]
    for name in ("pages.tif", "moving.gif"):
        pages[0].save(photos / name, save_all=True, append_images=pages[1:], duration=200)
    (photos / "1.png").rename(photos / "1.jfif")
    (photos / "2.png").write_bytes((photos / "2.png").read_bytes()[:999])
    (photos / "notes.txt").write_text("Taken on Monday.\n" * 99)
    write_clip(photos / "clip.MTS", shades(5), [0, 0.1, 0.3, 2, 3.9], format="mpegts")
    with pytest.raises(SystemExit, match=r"1 of 6 files were skipped$"):
        predict(tiny_config, out := tmp_path / "out", photos, "--stride", 2)
    printed = capsys.readouterr()
    assert "left out: 1 other than photos or videos ('notes.txt')\n" in printed.err
    assert printed.out.startswith("2 photos and 5 frames and 3 pages, with")

    images = written(out)["images"]
    assert [(Path(i["file_name"]).stem, i.get("frame_index"), i.get("time")) for i in images] == [
        *[("0", None, None), ("1", None, None)],
        *[("clip", 0, 0), ("clip", 2, 0.3), ("clip", 4, 3.9)],
        *[("moving", 0, 0), ("moving", 2, 0.4)],
        *[("pages", number, None) for number in range(3)],
    ]
    codec, times, _, length = played(out / "overlays/clip.mp4")
    assert (codec, times, length) == ("h264", [0, 0.3, 3.9], pytest.approx(4))
    assert (out / "overlays/pages/000001.jpg").read_bytes() == (out / "overlays/1.jpg").read_bytes()
    for entry in written(out, "panoptic.json")["annotations"]:
        assert (out / "panoptic" / entry["file_name"]).exists()
    frame = played(photos / "clip.MTS")[2][4]
    scores = [e["score"] for e in written(out)["annotations"] if e["image_id"] == images[4]["id"]]
    free_memory((predictor := Predictor(tiny_config)).model)  # as the command: MKL sums otherwise
    expected = predictor(frame, 0.05)["instances"].scores
    assert scores and sorted(scores, reverse=True) == expected.tolist()


def test_batches_across_files_change_nothing(tiny_config, photos, tmp_path):
    write_clip(photos / "1a.mp4", shades(3))
    (photos / "0a.png").touch()
    for size in (1, 4):
        with pytest.raises(SystemExit, match="1 of 5 files"):
            predict(tiny_config, tmp_path / str(size), photos, "TEST.IMS_PER_BATCH", size)
    alone, batched = (written(tmp_path / size) for size in "14")
    assert alone["images"] == batched["images"] and len(alone["images"]) == 6
    for one, other in zip(alone["annotations"], batched["annotations"], strict=True):
        assert (one["image_id"], one["area"]) == (other["image_id"], other["area"])
        assert [one["score"], *one["bbox"]] == pytest.approx(
            [other["score"], *other["bbox"]], abs=1e-3
        )


def test_a_longer_video_holds_no_more_results(tiny_config, tmp_path, monkeypatch):
    def launch(self, batch, threshold):
        tracemalloc.start()  # only now, to leave out the model
        ids = torch.zeros(self.output_size(batch[0]), dtype=torch.int32)
        objects = Objects(torch.zeros(99, dtype=torch.long), torch.rand(99, 4), torch.ones(99))
        return [Pending.ready(Result(objects, Segments(ids, {}), ids - 1), torch.zeros(()))]

    monkeypatch.setattr(TokenAdapterMaskDINO, "launch", launch)
    peaks = []
    for count in (1, 5, 65):  # the first run also imports
        clip = write_clip(tmp_path / f"{count}.mp4", shades(count, (128, 160)))
        try:
            predict(tiny_config, tmp_path / str(count), clip, "--no-overlays")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # The pixels of 60 frames are 3.7 MB, and their annotations as much.
    assert peaks[1] > 0 and peaks[2] - peaks[1] < 1.5e6


def test_a_damaged_video_keeps_its_intact_frames(tiny_config, tmp_path, capfd):
    data = write_clip(tmp_path / "cut.mkv", shades(12), g=2).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(data[: len(data) // 2])
    (tmp_path / "bad.mp4").write_bytes(data[100:900])
    with pytest.raises(SystemExit, match="2 of 2 files were skipped or are incomplete"):
        predict(tiny_config, out := tmp_path / "out", tmp_path)
    skipped, incomplete = capfd.readouterr().err.splitlines()
    assert "bad.mp4: it is damaged" in skipped and "cut.mkv is damaged" in incomplete
    assert 0 < len(written(out)["images"]) == len(played(out / "overlays/cut.mp4")[1]) < 12


def test_after_a_failed_video_the_work_is_kept(tiny_config, passes, tmp_path, monkeypatch):
    def at_a_limit(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            write_video(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    clip, out = write_clip(tmp_path / "a.mp4", shades(3)), tmp_path / "out"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"large.*overlays/a\.mp4"):
        patch.setattr("token_adapter.d2.predict.folder.write_video", at_a_limit)
        predict(tiny_config, out, clip)
    assert not list(out.glob("overlays/*"))
    predict(tiny_config, out, clip)
    assert len(passes) == len(played(out / "overlays/a.mp4")[1]) == 3


def test_a_photo_too_large_for_the_memory_is_told(tiny_config, photos, passes, tmp_path, capsys):
    (photos / "1.png").rename(photos / "huge.png")
    (photos / "2.png").rename(photos / "last.png")
    with pytest.raises(SystemExit, match="1 of 3 files were skipped"):
        predict(tiny_config, tmp_path / "out", photos, "TEST.IMS_PER_BATCH", 2)
    assert f"not enough memory for {photos}/huge.png" in capsys.readouterr().err
    assert [path.stem for path in sorted(tmp_path.glob("out/overlays/*"))] == ["0", "last"]


def test_a_second_batch_leaves_a_folder_that_agrees_with_itself(tiny_config, photos, tmp_path):
    predict(tiny_config, out := tmp_path / "out", photos / "0.png", photos / "1.png")
    first = contents(out)
    (out / "overlays/mine.txt").write_text("mine")
    predict(tiny_config, out, photos / "2.png")
    assert contents(out / "earlier/1") == first
    assert sorted(path.name for path in out.glob("[op]*/*")) == ["2.jpg", "2.png", "mine.txt"]
    predict(tiny_config, out, photos / "2.png", "--no-overlays")  # the same photo: replaced
    assert sorted(path.name for path in out.glob("[eop]*/*")) == ["1", "2.png", "mine.txt"]


def test_a_class_filter_keeps_those_classes_and_no_more(trained_config, scenes, tmp_path):
    photo, whole, some = scenes / "images/000000.png", tmp_path / "whole", tmp_path / "some"
    predict(trained_config, whole, photo)
    names = {entry["id"]: entry["name"] for entry in written(whole)["categories"]}
    segments = written(whole, "panoptic.json")["annotations"][0]["segments_info"]
    wanted = {written(whole)["annotations"][0]["category_id"], segments[-1]["category_id"]}
    listed = ", ".join(names[key].upper() for key in wanted)
    predict(trained_config, some, photo, "--classes", listed, "--no-overlays")
    for name in ("instances.json", "semantic.json"):
        all_, kept = (
            [e | {"id": 0} for e in written(f, name)["annotations"]] for f in (whole, some)
        )
        assert kept == [entry for entry in all_ if entry["category_id"] in wanted] != all_
    kept = [segment for segment in segments if segment["category_id"] in wanted]
    assert written(some, "panoptic.json")["annotations"][0]["segments_info"] == kept != segments
    ids, left = (read_segment_ids(folder / "panoptic/000000.png") for folder in (whole, some))
    assert (left == ids * np.isin(ids, [segment["id"] for segment in kept])).all()
    assert not (some / "overlays").exists()
    with pytest.raises(SystemExit, match=f"no '{names[1]}s'. Its nearest names are '{names[1]}'"):
        predict(trained_config, some, photo, "--classes", f"{names[1]}s")


def test_boxes_and_masks_are_drawn_where_they_lie():
    overlay, mask = Overlay(np.zeros((300, 2400, 3), np.uint8), 2400), np.zeros((300, 2400), bool)
    mask[100:200, 2100:2300] = True
    overlay.add(mask, 3, "", is_thing=True)
    overlay.add_box([2050, 50, 2350, 250], 3, "cat")
    pixels = np.array(overlay.draw())
    assert (pixels[150, 2200] == colour(3) // 2).all() and (pixels[249, 2200] == colour(3)).all()
    assert not pixels[:, :2000].any()
