import http.server
import pickle
import shlex
import threading
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

from tests.support.helpers import close, evaluate
from token_adapter import InputError
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.checkpoint.files import CLASSES_KEY, RECORD_KEY
from token_adapter.d2.checkpoint.weights import load_weights
from token_adapter.d2.modeling.build import build_untrained, load_starting_weights
from token_adapter.d2.modeling.record import BOX_TYPE, check_record, config_record
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.sample.dataset import CATEGORIES


@pytest.fixture
def weights(tiny_config):
    return torch.load(tiny_config.with_suffix(".pth"))["model"]


def load(tiny_config, source, *options):
    return load_model(load_config(tiny_config, ["MODEL.WEIGHTS", source, *options])).state_dict()


@pytest.mark.parametrize("parts", [1, 3])
def test_every_usual_file_format_loads(tiny_config, weights, tmp_path, parts, monkeypatch):
    size = sum(tensor.nbytes for tensor in weights.values())
    monkeypatch.setattr("token_adapter.d2.checkpoint.weights.BYTES_PER_MAPPING", size // parts)
    torch.save({"model": weights, "best": np.float64(1), "step": np.int64(2)}, tmp_path / "a.pth")
    torch.save({f"module.{key}": value for key, value in weights.items()}, tmp_path / "b.pth")
    arrays = {key: value.numpy() for key, value in weights.items()}
    (tmp_path / "c.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "x"}, protocol=2))
    (tmp_path / "d.pkl").write_bytes(pickle.dumps({"model": weights}))
    once = {value.data_ptr(): (key, value) for key, value in weights.items()}
    safetensors.torch.save_file(dict(once.values()), tmp_path / "e.safetensors")
    for path in tmp_path.iterdir():
        close(load(tiny_config, path), weights, 0)


def test_a_large_checkpoint_is_read_from_one_mapping_after_another(monkeypatch):
    monkeypatch.setattr("token_adapter.d2.checkpoint.weights.BYTES_PER_MAPPING", 10)
    layer, first = torch.nn.Linear(4, 1), {"weight": torch.ones(1, 4), "bias": torch.ones(1)}
    load_weights(layer, first, "file", remap=lambda: {key: 2 * first[key] for key in first})
    assert layer.weight.tolist() == [[1] * 4] and layer.bias.tolist() == [2]


def test_missing_and_misshapen_keys_are_named(tiny_config, weights, tmp_path):
    del weights["backbone.norm2.bias"]
    weights["sem_seg_head.predictor.class_embed.bias"] = torch.zeros(80)
    torch.save({"model": weights}, tmp_path / "bad.pth")
    cause = r"1 missing \(backbone.norm2.bias\); 1 mis-shaped .*bias is \[80\] where .* \[10\]"
    with pytest.raises(InputError, match=cause):
        load(tiny_config, tmp_path / "bad.pth")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name, save", [("x.pth", torch.save), ("x.pkl", pickle.dump)])
def test_checkpoints_run_no_code_unless_trusted(
    tiny_config, weights, tmp_path, monkeypatch, name, save
):
    with (tmp_path / name).open("wb") as file:
        save({"model": weights, "extra": Touches(tmp_path / "ran")}, file)
    with pytest.raises(InputError, match="holds a Python object"):
        load(tiny_config, tmp_path / name)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("TOKEN_ADAPTER_TRUST_FILES", "1")
    close(load(tiny_config, tmp_path / name), weights, 0)


def test_a_truncated_file_is_named(tiny_config, tmp_path):
    (tmp_path / "cut.pth").write_bytes(tiny_config.with_suffix(".pth").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut\.pth: it is cut short"):
        load(tiny_config, tmp_path / "cut.pth")


@pytest.mark.parametrize(
    "wrap, prefix",
    [
        (lambda state: {"state_dict": state, "epoch": 3, "step": torch.tensor(2)}, "model."),
        (lambda state: {"model_state_dict": state, "args": Namespace(lr=0.1)}, "module._orig_mod."),
        (lambda state: {"module": {"model": state}, 7: None}, ""),
    ],
)
def test_training_starts_from_other_trainers_files(tiny_config, weights, tmp_path, wrap, prefix):
    torch.save(wrap({prefix + key: value for key, value in weights.items()}), tmp_path / "x.ckpt")
    close(start(tiny_config, "MODEL.WEIGHTS", tmp_path / "x.ckpt"), weights, 0)


def start(config, *options):
    cfg = load_config(config, options)
    load_starting_weights(model := build_untrained(cfg), cfg)
    return model.state_dict()


@pytest.mark.parametrize(
    "contents, cause",
    [
        ({"teacher": {"a": torch.ones(1)}}, "holds no weights"),
        ({"conv.weight": torch.ones(1)}, "no tensor of .* is one of this model's"),
        ({"a": torch.ones(1), "model.a": torch.ones(1)}, "several models"),
    ],
)
@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS"])
def test_a_file_that_gives_no_tensor_is_refused(tiny_segmenter, tmp_path, contents, cause, key):
    torch.save(contents, tmp_path / "x.pth")
    with pytest.raises(InputError, match=cause):
        start(tiny_segmenter, "MODEL.WEIGHTS", "", key, tmp_path / "x.pth")


def test_a_segmenters_backbone_loads_whole_or_is_refused(tiny_segmenter, tmp_path):
    whole = torch.load(tiny_segmenter.with_name("checkpoint.pth"))["model"]
    encoder = {key: value for key, value in whole.items() if key.startswith("encoder.")}
    vit = {key.removeprefix("encoder."): value for key, value in encoder.items()}
    options = "MODEL.WEIGHTS", "", "MODEL.BACKBONE.WEIGHTS", tmp_path / "vit.pth"
    torch.save(vit, tmp_path / "vit.pth")
    loaded = start(tiny_segmenter, *options)
    close({key: loaded[key] for key in encoder}, encoder, 0)
    del vit["norm.bias"]
    torch.save(vit, tmp_path / "vit.pth")
    with pytest.raises(InputError, match="1 missing"):
        start(tiny_segmenter, *options)


def test_only_tensors_that_inference_reads_must_be_sound(tiny_config, weights, tmp_path):
    weights["sem_seg_head.predictor.label_enc.weight"] = torch.zeros(80, 32)
    torch.save(weights, tmp_path / "a.pth")
    load(tiny_config, tmp_path / "a.pth")
    weights["backbone.norm2.bias"][0] = torch.nan
    torch.save(weights, tmp_path / "b.pth")
    with pytest.raises(InputError, match=r"1 not finite \(backbone.norm2.bias"):
        load(tiny_config, tmp_path / "b.pth")


@contextmanager
def serving(replies, paths=None):
    """Answer with each of `replies` in turn, and no length. Requests go into `paths`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            ([] if paths is None else paths).append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/tiny.pth"
        finally:
            server.shutdown()


def test_a_download_is_cached_by_its_whole_url_once_it_loads(
    tiny_config, weights, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    whole = tiny_config.with_suffix(".pth").read_bytes()
    with serving([whole[:5000], b"<html>Sign in</html>", whole]) as url, serving([b""]) as other:
        for _ in range(2):
            with pytest.raises(
                InputError, match=r"cannot download .* cut short or not a checkpoint"
            ):
                load(tiny_config, url)
            assert not list(tmp_path.rglob("*.pth"))
        for _ in range(2):
            close(load(tiny_config, url), weights, 0)
        with pytest.raises(InputError, match="cannot download"):
            load(tiny_config, other)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    "extra, cause",
    [
        ("sem_seg_head.gate", r"1 not in the model \(sem_seg_head.gate\).*MODEL.IGNORED_WEIGHTS"),
        ("pixel_mean", r"comes with MODEL.PIXEL_MEAN \[1,1,1\]"),
    ],
)
def test_a_tensor_that_would_be_dropped_is_refused(tiny_config, weights, tmp_path, extra, cause):
    torch.save(weights | {extra: torch.ones(3)}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=cause):
        load(tiny_config, tmp_path / "a.pth")


def test_our_checkpoint_brings_its_preprocessing(tiny_config, weights, tmp_path):
    trained = load_config(tiny_config, ["MODEL.PIXEL_MEAN", "[1,2,3]", "INPUT.FORMAT", "BGR"])
    torch.save({"model": weights, RECORD_KEY: config_record(trained)}, tmp_path / "a.pth")
    model = load_model(load_config(tiny_config, ["MODEL.WEIGHTS", tmp_path / "a.pth"]))
    assert model.pixel_mean.flatten().tolist() == [1, 2, 3] and model.prepare.reads_bgr
    with pytest.raises(InputError, match=r"needs INPUT\.FORMAT BGR"):
        load_model(
            load_config(tiny_config, ["MODEL.WEIGHTS", tmp_path / "a.pth", "INPUT.FORMAT", "RGB"])
        )


def test_a_urls_secret_reaches_no_file_and_no_message(tiny_config, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    with serving([tiny_config.with_suffix(".pth").read_bytes(), b"denied"], paths := []) as url:
        options = ["TEST.MAX_IMAGES", 1, "MODEL.WEIGHTS"]
        evaluate(tiny_config, tmp_path / "run", *options, f"{url}?sig=SECRET")
        for words in (
            [f"{url}?sig=SECRET 2"],
            [url.replace("//", "//me:SECRET@")],
            [f"{url}?sig=SECRET", "SEED"],
            ["", "SEED", f"{url}?sig=SECRET"],
        ):
            with pytest.raises(SystemExit) as refusal:
                evaluate(tiny_config, tmp_path / "refused", *options, *words)
            assert "tiny.pth" in str(refusal.value) and "SECRET" not in str(refusal.value)
    assert paths == ["/tiny.pth?sig=SECRET", "/tiny.pth?sig=SECRET%202"]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"runs.csv", "results.json", "config.yaml", "log.txt"} < {path.name for path in files}
    assert not any(b"SECRET" in bytes(path) + path.read_bytes() for path in files)
    assert "SECRET" not in "".join(capfd.readouterr())

    monkeypatch.setattr("token_adapter.io.urls._whole_urls", {})  # as in a later process
    load_model(tmp_path / "run/config.yaml")
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="give the whole URL"):
        load_model(tmp_path / "run/config.yaml")


def test_an_evaluation_reads_and_checks_its_checkpoint_once(
    tiny_config, weights, tmp_path, monkeypatch
):
    torch.save({"model": weights, CLASSES_KEY: CATEGORIES}, path := tmp_path / "a.pth")
    calls = []
    for owner, name in ((ZipFile, "testzip"), (torch, "load")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name), calls))
    evaluate(tiny_config, tmp_path, "MODEL.WEIGHTS", path, "TEST.MAX_IMAGES", 1)
    assert calls == ["load", "load", "testzip"]  # the first only maps it, for its classes


def counted(function, calls):
    return lambda *args, **keys: calls.append(function.__name__) or function(*args, **keys)


def test_the_message_names_the_key_that_ignores_tensors(tiny_config, weights, tmp_path):
    extra = {f"sem_seg_head.predictor.spare.{index}.bias": torch.ones(1) for index in range(30)}
    torch.save(weights | extra, tmp_path / "a.pth")
    with pytest.raises(InputError, match="30 not in the model") as refusal:
        load(tiny_config, tmp_path / "a.pth")
    offer = shlex.split(str(refusal.value).partition("add: ")[2])
    assert offer == ["MODEL.IGNORED_WEIGHTS", '["sem_seg_head.predictor.spare."]']
    close(load(tiny_config, tmp_path / "a.pth", *offer), weights, 0)


def test_an_official_files_name_brings_its_box_type(tiny_config, test_data, weights, tmp_path):
    name, key = "maskdino_swinl_50ep_300q_hid2048_3sd1_instance_{}ap.pth", BOX_TYPE
    plain = tmp_path / name.format("mask52.1ap_box58.3")
    enhanced = tmp_path / name.format("maskenhanced_mask52.3ap_box59.0")
    for config, path, expected in (("", plain, "no"), ("_plain_boxes", enhanced, "bitmask")):
        cfg = load_config(f"coco/instance/swin_large{config}", ["MODEL.WEIGHTS", path])
        assert expected == cfg.MODEL.MaskDINO.INITIALIZE_BOX_TYPE
    torch.save(weights, plain)
    with pytest.raises(InputError, match=f"needs {key} no, but the config has bitmask"):
        load(tiny_config, plain, key, "bitmask")
    linked = load_config(
        test_data / "reference/maskdino/swinl_instance.yaml", ["MODEL.WEIGHTS", plain]
    )
    with pytest.raises(InputError, match=f"needs {key} no"):
        check_record({}, linked, {}, plain)


def test_an_imagenet_swin_as_the_model_is_told_its_key_and_window(tiny_config, tmp_path):
    torch.save(Swin(16, (2, 2, 4, 2), (1, 2, 2, 4), 7).state_dict(), tmp_path / "swin.pth")
    with pytest.raises(InputError, match=r"WINDOW_SIZE 7, not 4.*as MODEL\.BACKBONE\.WEIGHTS"):
        load(tiny_config, tmp_path / "swin.pth")
    with pytest.raises(InputError, match="WINDOW_SIZE 7, not 4"):
        start(tiny_config, "MODEL.WEIGHTS", tmp_path / "swin.pth")


@torch.no_grad()
def test_torchvisions_resnet_is_a_backbone(tiny_config, tmp_path):
    with torch.device("meta"):  # its own initialisation takes seconds
        reference = torchvision.models.resnet50().eval()
    for tensor in reference.to_empty(device="cpu").state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) / (tensor[0].numel() if tensor.dim() > 1 else 1))
    torch.save(reference.state_dict(), tmp_path / "resnet.pth")
    options = [
        "MODEL.BACKBONE.NAME",
        "build_resnet_backbone",
        "MODEL.WEIGHTS",
        tmp_path / "resnet.pth",
    ]
    model = build_untrained(cfg := load_config(tiny_config, options))
    with pytest.raises(InputError, match=r"conv1\.weight, bn1.*as MODEL\.BACKBONE\.WEIGHTS"):
        load_weights(model, reference.state_dict(), "resnet.pth")
    load_starting_weights(model, cfg)
    image = torch.rand(1, 3, 64, 64)
    close(model.backbone(image)["res5"], torch.nn.Sequential(*[*reference.children()][:-2])(image))
