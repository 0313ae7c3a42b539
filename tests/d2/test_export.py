"""Ready ONNX files, held against the model that they were made from."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.support.helpers import close, command, evaluate
from token_adapter import InputError
from token_adapter.d2 import Predictor
from token_adapter.d2.export import files

ADAPTER = "MODEL.TOKEN_ADAPTER"
PAPER = [f"{ADAPTER}.L_B", 1, f"{ADAPTER}.L_M", 2]
SHAPES = (200, 70), (61, 150), (33, 35)


def export(config, path, scenes, *options):
    photo = scenes / "images/000000.png"
    command("export", photo, "--config", config, "--scope", "ready", "--output", path, *options)
    return path


@pytest.fixture(scope="module")
def ready(trained_config, scenes, tmp_path_factory):
    return export(trained_config, tmp_path_factory.mktemp("ready") / "m.onnx", scenes, *PAPER)


def test_a_file_gives_the_answers_of_predictor_on_photos_of_any_shape(
    ready, trained_config, scenes
):
    ours, exported = Predictor(trained_config, PAPER), Predictor(ready)
    assert exported.classes == [{k: one[k] for k in exported.classes[0]} for one in ours.classes]
    for size in SHAPES:
        photo = Image.open(scenes / "images/000001.png").resize(size)
        expected, found = (one(photo, 0) for one in (ours, exported))
        before, after = expected["instances"][:3], found["instances"][:3]
        close(after.scores, before.scores, 0.01)
        close(after.pred_boxes.tensor, before.pred_boxes.tensor, 0.5)
        assert (after.pred_masks == before.pred_masks).float().mean() > 0.995
        # The file's resizing rounds otherwise, which shows on a photo that is enlarged threefold.
        least = 0.95 if max(size) < 40 else 0.99
        assert (found["labels"] == expected["labels"]).float().mean() > least
        (ids, segments), (own_ids, own_segments) = found["panoptic_seg"], expected["panoptic_seg"]
        assert (ids == own_ids).float().mean() > least
        assert [one["name"] for one in segments] == [one["name"] for one in own_segments]

    session = onnxruntime.InferenceSession(ready)
    inputs = {"image": np.array(photo), "threshold": np.array(0, np.float32)}
    (clipped,) = session.run(["boxes"], inputs)
    (whole,) = session.run(["boxes"], inputs | {"margin": np.array(np.inf, np.float32)})
    assert (whole != clipped).any() and (whole.clip(0, size * 2) == clipped).all()

    about = {one.key: json.loads(one.value) for one in onnx.load(ready).metadata_props}
    assert [*about["outputs"]] == [one.name for one in onnx.load(ready).graph.output]
    assert about["class_names"] == ours.class_names and "L_m 2" in about["setting"]

    # Every command takes it as a model.
    folder = ready.parent
    expected = evaluate(trained_config, folder / "torch", *PAPER)
    found = evaluate(ready, folder / "onnx", "DATASETS.TEST", ["tiny_scenes"])
    for task, name in (("bbox", "AP"), ("segm", "AP"), ("panoptic_seg", "PQ")):
        assert found[task][name] == pytest.approx(expected[task][name], abs=0.5)
    assert expected["segm"]["AP"] > 2
    command("predict", scenes / "images", "--config", ready, "--output", folder / "predicted")
    assert len(json.loads((folder / "predicted/panoptic.json").read_text())["annotations"]) == 5
    command(
        "compare",
        "--config",
        trained_config,
        "--setting",
        ready,
        "--no-gflops",
        "--no-control",
        "--output",
        folder / "compared",
    )
    _, row = json.loads((folder / "compared/compare.json").read_text())["results"]
    assert row["segm"]["AP"] == pytest.approx(found["segm"]["AP"])
    with pytest.raises(InputError, match="export it again"):
        Predictor(ready, PAPER)


def test_int8_with_fewer_tokens_is_exported_in_integers(trained_config, scenes, tmp_path):
    options = [*PAPER, f"{ADAPTER}.METHOD", "adaptive", "MODEL.PRECISION", "int8"]
    path = export(trained_config, tmp_path / "m.onnx", scenes, *options)
    assert sum(node.op_type == "MatMulInteger" for node in onnx.load(path).graph.node) >= 40
    photo = scenes / "images/000001.png"
    ours, exported = Predictor(trained_config, options)(photo), Predictor(path)(photo)
    assert (ours["labels"] == exported["labels"]).float().mean() > 0.9


@pytest.mark.parametrize("precision, share", [("fp32", 0.97), ("fp16", 0.95)])
def test_segmenter_slides_its_windows_in_the_file(
    tiny_segmenter, scenes, tmp_path, precision, share
):
    path = export(tiny_segmenter, tmp_path / "m.onnx", scenes, "MODEL.PRECISION", precision)
    ours, exported = Predictor(tiny_segmenter), Predictor(path)
    for size in SHAPES:
        photo = np.array(Image.open(scenes / "images/000001.png").resize(size))
        assert torch.eq(ours(photo)["labels"], exported(photo)["labels"]).float().mean() > share


def test_a_file_that_disagrees_is_not_kept(tiny_segmenter, scenes, tmp_path, monkeypatch):
    trace = files.trace

    def upside_down(ready, *args, **kwargs):
        return trace(lambda image, *rest: ready(image.flip(0), *rest), *args, **kwargs)

    monkeypatch.setattr(files, "trace", upside_down)
    with pytest.raises(SystemExit, match="agrees with Predictor on only"):
        export(tiny_segmenter, tmp_path / "m.onnx", scenes)
    assert not (tmp_path / "m.onnx").exists()
