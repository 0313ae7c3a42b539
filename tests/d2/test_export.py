"""Ready ONNX files, held against the model that they were made from."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from tests.support.helpers import close, command, evaluate
from tests.support.peaks import mlp_with_peaks, token_error
from token_adapter import InputError
from token_adapter.d2 import Predictor
from token_adapter.d2.export import files
from token_adapter.d2.modeling.tracing import trace
from token_adapter.ops.linear import two_layers
from token_adapter.ops.precision import set_precision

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


def resize_of_file(model):
    """Return the first step of a ready file, in the form of `InputMaker.fitted`."""
    pixels = {"pixels": torch.zeros(3, 50, 60)}
    graph = trace(lambda image: [model.ready().resized(image)], pixels, free=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString())

    def fitted(photo, *_):
        (resized,) = session.run(None, {"pixels": photo.transpose(2, 0, 1).astype(np.float32)})
        return resized.transpose(1, 2, 0).astype(np.uint8)

    return fitted


def test_a_file_resizes_as_pillow_does_but_for_ties(tiny_config, scenes):
    """The file rounds a half up. Pillow's weights are in fixed point, which can tip it down."""
    model = Predictor(tiny_config).model
    fitted = resize_of_file(model)
    for size in SHAPES:
        photo = np.array(Image.open(scenes / "images/000001.png").resize(size))
        differences = fitted(photo).astype(int) - model.prepare.fitted(photo, *model.prepare.limits)
        assert {*differences.flat} <= {0, 1} and differences.mean() < 0.005


def test_a_file_gives_the_answers_of_predictor_on_photos_of_any_shape(
    ready, trained_config, scenes, monkeypatch
):
    ours, exported = Predictor(trained_config, PAPER), Predictor(ready)
    # The few pixels that the file resizes otherwise can move 3% of this weak model's labels.
    monkeypatch.setattr(ours.model.prepare, "fitted", resize_of_file(ours.model))
    assert exported.classes == [{k: one[k] for k in exported.classes[0]} for one in ours.classes]
    for size in SHAPES:
        photo = Image.open(scenes / "images/000001.png").resize(size)
        expected, found = (one(photo, 0) for one in (ours, exported))
        before, after = expected["instances"][:3], found["instances"][:3]
        close(after.scores, before.scores, 0.01)
        close(after.pred_boxes.tensor, before.pred_boxes.tensor, 0.5)
        assert (after.pred_masks == before.pred_masks).float().mean() > 0.995
        assert (found["labels"] == expected["labels"]).float().mean() > 0.999
        (ids, segments), (own_ids, own_segments) = found["panoptic_seg"], expected["panoptic_seg"]
        assert (ids == own_ids).float().mean() > 0.999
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


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_int8_file_keeps_the_channels_beside_a_peak(is_sparse):
    first, second, x = mlp_with_peaks(is_sparse)
    set_precision(nn.ModuleList([first, second]).requires_grad_(False), torch.int8)
    graph = trace(
        lambda tokens: [two_layers(tokens, first, "gelu", second)], {"x": x[:5]}, free=True
    )
    (y,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x.numpy()})
    assert 1e-3 < token_error(torch.from_numpy(y), second(F.gelu(first(x)))) < 0.07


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
    def upside_down(ready, *args, **kwargs):
        return trace(lambda image, *rest: ready(image.flip(0), *rest), *args, **kwargs)

    monkeypatch.setattr(files, "trace", upside_down)
    with pytest.raises(SystemExit, match="agrees with Predictor on only"):
        export(tiny_segmenter, tmp_path / "m.onnx", scenes)
    assert not (tmp_path / "m.onnx").exists()
