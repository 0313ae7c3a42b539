"""The inference loop answers each input once, whatever fails, and reads nothing back early."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import token_adapter
from tests.support.clips import write_clip
from tests.support.helpers import close, evaluate
from tests.support.hub_models import write_owl, write_sam
from token_adapter.d2 import Predictor
from token_adapter.d2.engine import loop
from token_adapter.d2.engine.loop import InferenceLoop, predictions
from token_adapter.d2.engine.prompts import prompted_input
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.d2.predict import run
from token_adapter.d2.predict.folder import ResultFolder
from token_adapter.d2.study import device_check
from token_adapter.errors import Failure, OutOfMemory
from token_adapter.io.photos import read_photo
from token_adapter.io.writing import Outputs
from token_adapter.ops import transfer
from token_adapter.patch.copies import meta_copy

SHADE_STEP = 10
CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
STEPS = "decode", "read", "prepare", "launch", "finish", "keep"


class Echo(torch.nn.Module):
    """Stands for a model: it answers with its input's shade, as every pixel's class."""

    device, runs_batches = torch.device("cpu"), True

    def __init__(self, is_asynchronous=False, fail=lambda step, shade: None, most=99):
        super().__init__()
        self.is_asynchronous, self.fail, self.most = is_asynchronous, fail, most

    def padded_size(self, item):
        return tuple(item["image"].shape[1:])

    def prepare(self, pixels):
        self.fail("prepare", shade_of(pixels))
        return {"image": torch.from_numpy(pixels).permute(2, 0, 1)}

    def launch(self, batch, threshold):
        assert len({self.padded_size(item) for item in batch}) == 1
        if len(batch) > self.most:
            raise CUBLAS
        for item in batch:
            self.fail("launch", shade_of(item["image"]))
        return [Pending({"image": item["image"]}, self.finish) for item in batch]

    def finish(self, tensors):
        self.fail("finish", shade := shade_of(tensors["image"]))
        return Result(classes=torch.full(tensors["image"].shape[1:], shade))


def shade_of(pixels):
    return round(np.asarray(pixels).mean() / SHADE_STEP)


def shaded(shade, side=4):
    return {"image": torch.full((3, 4, side), SHADE_STEP * shade), "file_name": shade}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """Photos and clips of two sizes, with the shades of their pictures, which are all different."""
    folder, shades = tmp_path_factory.mktemp("media"), {}
    for number, count in enumerate([1, 1, 1, 1, 1, 2, 3, 5, 6]):
        first = 1 + sum(map(len, shades.values()))
        own = range(first, first + count)
        frames = [np.full((16, 16 + 16 * (number % 2), 3), SHADE_STEP * n, np.uint8) for n in own]
        if count == 1:
            Image.fromarray(frames[0]).save(path := folder / f"{number}.png")
        else:
            write_clip(path := folder / f"{number}.mp4", frames)
        shades[path] = list(own)
    return shades


@settings(max_examples=80)
@given(data=st.data(), size=st.integers(1, 8), most=st.integers(1, 8), overlaps=st.booleans())
def test_each_picture_is_answered_once_whatever_fails(media, data, size, most, overlaps):
    paths = data.draw(st.lists(st.sampled_from(list(media)), min_size=1, unique=True))
    every = [shade for path in paths for shade in media[path]]
    faults = data.draw(st.dictionaries(st.sampled_from(every), st.sampled_from(STEPS), max_size=5))

    def fail(step, shade):
        if faults.get(shade) == step:
            raise MemoryError

    def read_frames(path, whole=run.read_frames):
        for frame, shade in zip(whole(path), media[path], strict=True):
            fail("decode", shade)
            yield frame._replace(read=lambda f=frame, s=shade: fail("read", s) or f.read())

    def annotations(classes, ids, usual=run.coco_writer.semantic_annotations):
        fail("keep", int(classes[0, 0]))
        kept.append(int(classes[0, 0]))
        return usual(classes, ids)

    kept, categories = [], [{"id": shade, "name": "", "isthing": 0} for shade in range(26)]
    predictor = mock.Mock(model=Echo(overlaps, fail, most), loop=InferenceLoop(size))
    with (
        TemporaryDirectory() as output,
        mock.patch.multiple(run, read_frames=read_frames, resume_key=lambda *_: ""),
        mock.patch.object(run.coco_writer, "semantic_annotations", annotations),
        mock.patch.object(loop.gc, "collect"),
    ):
        folder = ResultFolder(Outputs(Path(output)), paths, ["semantic"], categories, False)
        work = run.PredictionRun(predictor, folder)
        work.predict(), work.publish()
        written = json.loads(Path(output, "semantic.json").read_text()) if kept else None

    expected = []
    for path in paths:
        for number, shade in enumerate(media[path]):
            if faults.get(shade) == "decode":
                break
            if shade not in faults:
                expected.append((str(path), number, shade))
    assert kept == [shade for _, _, shade in expected]
    assert work.skipped.names == {str(path) for path in paths if faults.keys() & media[path]}
    if written:
        images = {image["id"]: image for image in written["images"]}
        rows = [(images[a["image_id"]], a["category_id"]) for a in written["annotations"]]
        assert [(i["file_name"], i.get("frame_index", 0), shade) for i, shade in rows] == expected


def test_an_input_is_tried_truly_alone_before_it_fails():
    unfinished, second_is_launched = set(), threading.Event()

    def fail(step, shade):
        if step == "launch":
            if shade == 1 and (unfinished or not second_is_launched.is_set()):
                raise torch.OutOfMemoryError
            unfinished.add(shade)
            second_is_launched.set()
        elif step == "finish":
            threading.Event().wait(0.05)
            unfinished.remove(shade)

    results = InferenceLoop(1).results(Echo(True, fail), map(shaded, (1, 2)), predictions())
    assert [int(result.classes[0, 0]) for result in results] == [1, 2]


def test_graphs_that_fill_the_memory_cost_no_later_batch_its_size(monkeypatch):
    model, sizes = Echo(most=0), []
    monkeypatch.setattr(loop, "drop_graphs", lambda: setattr(model, "most", 4))

    def launch(model, batch):
        sizes.append(len(batch))
        return model.launch(batch, None)

    assert len(InferenceLoop(4).results(model, map(shaded, range(8)), launch)) == 8
    assert sizes == [4, 4, 4]


def test_a_lack_of_memory_within_a_capture_is_one_too():
    def fail(step, shade):
        try:
            raise torch.OutOfMemoryError
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    ((_, outcome),) = InferenceLoop(1).run(Echo(fail=fail), [shaded(7)], dict, predictions())
    assert isinstance(outcome, Failure) and isinstance(outcome.error, OutOfMemory)
    with pytest.raises(ZeroDivisionError):
        InferenceLoop(1).results(Echo(fail=lambda *_: 1 / 0), [shaded(7)], predictions())


def test_an_input_of_a_rare_size_holds_back_only_a_few_batches():
    read = []
    items = (read.append(n) or shaded(n % 20, 4 if n else 8) for n in range(99))
    next(InferenceLoop(2).run(Echo(), items, dict, predictions()))
    assert len(read) == 2 * loop.MOST_WAITING_BATCHES


def test_of_two_threads_only_the_one_whose_outputs_are_not_finite_fails(tiny_config, scenes):
    predict, photo = Predictor(tiny_config), read_photo(scenes / "images/000000.png")
    expected, both_are_in = predict(photo, 0)["instances"].scores, threading.Barrier(2)
    hooks = [len(module._forward_hooks) for module in predict.model.modules()]

    def spoil_black(backbone, inputs, features):
        both_are_in.wait(60)
        assert len(backbone._forward_hooks) == 1  # this one
        features["res5"][0, 0, 0, 0] *= 1 if inputs[0].max() > 0 else torch.nan

    with predict.model.backbone.register_forward_hook(spoil_black), ThreadPoolExecutor(2) as pool:
        sound, spoilt = (pool.submit(predict, pixels, 0) for pixels in (photo, 0 * photo))
    close(sound.result()["instances"].scores, expected)
    assert isinstance(spoilt.exception(), FloatingPointError)
    assert hooks == [len(module._forward_hooks) for module in predict.model.modules()]


def test_the_fp32_copy_follows_the_setting_and_the_weights(trained_config, overflowing, scenes):
    half, whole = (
        Predictor(trained_config, [*overflowing, "MODEL.PRECISION", precision])
        for precision in ("fp16", "fp32")
    )
    seen = []
    for change in (
        lambda model: None,
        lambda model: token_adapter.apply(model, "lines", l_m=4, r=(0.5, 0.5)),
        lambda model: model.sem_seg_head.predictor.class_embed.bias.data.add_(1),
        lambda model: model.backbone.norm3.load_state_dict(
            model.backbone.norm3.state_dict() | {"bias": torch.ones(128)}
        ),
    ):
        change(half.model), change(whole.model)
        ours, expected = (p(scenes / "images/000000.png", 0)["instances"] for p in (half, whole))
        assert torch.equal(ours.scores, expected.scores)
        seen.append(tuple(ours.scores.tolist()))
    assert len(set(seen)) == 4 and half.loop._fp32_copies


class Transfers(TorchDispatchMode):
    """With the meta device for a GPU, notes each copy to the host and each that blocks."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if name == "copy_" and args[0].is_cpu and args[1].is_meta:
            self.events.append("to the host")
            return args[0].zero_()
        is_upload = name == "_to_copy" and args[0].is_cpu and str(kwargs.get("device")) == "meta"
        if is_upload and not kwargs.get("non_blocking"):
            self.events.append("a blocking upload")
        if name == "index" and {tensor.is_meta for tensor in tensors} == {True, False}:
            self.events.append("a blocking upload of an index")
        return func(*args, **kwargs)  # any other read of a value fails on this device


class ListUploads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert func not in (torch.tensor, torch.Tensor.new_tensor) or not result.is_meta
        return result


@pytest.fixture(scope="module")
def configs(tiny_config, tiny_segmenter, tmp_path_factory):
    sam = write_sam(tmp_path_factory.mktemp("hub"))
    owl = write_owl(tmp_path_factory.mktemp("owl"))
    return {"MaskDINO": tiny_config, "Segmenter": tiny_segmenter, "SAM": sam, "OWL-ViT": owl}


def predictor_and_inputs(configs, name, scenes):
    keys = ["MODEL.CLASSES", ["cat", "dog"]] if name in ("SAM", "OWL-ViT") else []
    predict = Predictor(configs[name], [*keys, "MODEL.TOKEN_ADAPTER.L_M", 2])
    photo = read_photo(scenes / "images/000000.png")[:75, :110].copy()
    if name == "SAM":
        return predict, [prompted_input(predict.model, photo, [[5, 8, 60, 40]] * 2, [0, 1])]
    photos = [photo, 255 - photo] if predict.model.runs_batches else [photo]
    return predict, list(map(predict.model.prepare, photos))


@pytest.mark.parametrize("name", ["MaskDINO", "Segmenter", "SAM", "OWL-ViT"])
@pytest.mark.parametrize("threshold", [None, 0.3])
def test_nothing_is_read_back_between_a_launch_and_its_one_copy(configs, scenes, name, threshold):
    predict, items = predictor_and_inputs(configs, name, scenes)
    model = meta_copy(predict.model)
    with Transfers():  # the first pass of a size uploads its tables
        loop._launch(model, items, predictions(threshold))
    with Transfers() as transfers, ListUploads():
        loop._launch(model, items, predictions(threshold))
    assert transfers.events == ["to the host"]


@contextmanager
def as_on_a_device():
    with mock.patch.object(transfer, "HOST", "none"):
        yield


@pytest.mark.parametrize("name", ["MaskDINO", "Segmenter", "SAM", "OWL-ViT"])
def test_a_devices_way_gives_the_hosts_results(configs, trained_config, scenes, name):
    predict, items = predictor_and_inputs(configs | {"MaskDINO": trained_config}, name, scenes)
    expected = InferenceLoop(2).results(predict.model, items, predictions(0.05))
    with as_on_a_device():
        assert predict.model.is_asynchronous
        results = InferenceLoop(2).results(predict.model, items, predictions(0.05))
    assert any(len(r.objects.scores) if r.objects else r.classes.any() for r in expected)
    for result, host in zip(results, expected, strict=True):
        if host.objects:
            close(result.objects[:3], host.objects[:3])
            assert result.objects.masks == host.objects.masks
        if host.segments:
            assert result.segments.classes == host.segments.classes
            assert torch.equal(result.segments.ids, host.segments.ids)
        assert host.classes is None or torch.equal(result.classes, host.classes)


def test_every_thread_works_on_the_models_own_device(monkeypatch):
    model, entered = Echo(True), []
    model.device = torch.device("cuda", 1)

    @contextmanager
    def select(device):
        entered.append((threading.current_thread(), device))
        yield

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    InferenceLoop(2, 1).results(model, map(shaded, range(4)), predictions())
    threads, devices = map(set, zip(*entered, strict=True))
    assert len(threads) == 3 and devices == {model.device}


def test_an_evaluation_names_a_damaged_photo_and_then_needs_only_that(
    tiny_config, scenes, tmp_path, capsys, monkeypatch
):
    photos = tmp_path / "images"
    photos.mkdir()
    for path in scenes.glob("images/*"):
        (photos / path.name).write_bytes(path.read_bytes()[: 2000 if "1" in path.name else None])
    keys = "DATASETS.TEST_FILES.IMAGES", photos, "TEST.MAX_IMAGES", 3
    keys += "DATASETS.TEST_FILES.INSTANCES", scenes / "instances.json"
    with pytest.raises(SystemExit, match="1 file was skipped"):
        evaluate(tiny_config, tmp_path / "out", *keys)
    assert "000001.png: image file is truncated" in capsys.readouterr().err
    (photos / "000001.png").write_bytes((scenes / "images/000001.png").read_bytes())
    with mock.patch.object(
        MetaArch, "preprocess", autospec=True, side_effect=MetaArch.preprocess
    ) as seen:
        assert evaluate(tiny_config, tmp_path / "out", *keys)["images"] == 3
    names = [item.get("file_name") for call in seen.call_args_list for item in call.args[1]]
    assert [Path(name).name for name in names if name] == ["000001.png"]


def test_a_task_that_is_no_longer_run_leaves_no_file_beside_the_results(tiny_config, tmp_path):
    evaluate(tiny_config, tmp_path, "TEST.MAX_IMAGES", 1)
    archive = (tmp_path / (name := "inference/tiny_scenes/panoptic_results.zip")).read_bytes()
    evaluate(tiny_config, tmp_path, "TEST.MAX_IMAGES", 1, "MODEL.MaskDINO.TEST.PANOPTIC_ON", False)
    assert [path.name for path in tmp_path.glob("inference/*/*")] == ["coco_instances_results.json"]
    assert (tmp_path / "earlier/1" / name).read_bytes() == archive


def test_the_check_of_a_device_fails_if_its_answers_differ(trained_config, monkeypatch):
    few, load_model = ["TEST.MAX_IMAGES", 2], device_check.load_model
    assert device_check.check_evaluation(str(trained_config), "cpu", few)["passed"]
    faults = iter([1.5, 1.0])

    def unsound(cfg):
        model = load_model(cfg)
        model.backbone.patch_embed.proj.weight.data[::2] *= next(faults) ** 4
        return model

    monkeypatch.setattr(device_check, "load_model", unsound)
    assert not device_check.check_evaluation(str(trained_config), "cpu", few)["passed"]
