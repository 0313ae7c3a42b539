import http.server
import pickle
import threading
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.helpers import close
from token_adapter import InputError
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.checkpoint.files import RECORD_KEY
from token_adapter.d2.modeling.build import build_untrained, load_starting_weights
from token_adapter.d2.modeling.record import config_record


@pytest.fixture
def weights(tiny_config):
    return torch.load(tiny_config.with_suffix(".pth"))["model"]


def load(tiny_config, source):
    return load_model(load_config(tiny_config, ["MODEL.WEIGHTS", str(source)])).state_dict()


def test_every_usual_file_format_loads(tiny_config, weights, tmp_path):
    torch.save({"model": weights, "best": np.float64(1), "step": np.int64(2)}, tmp_path / "a.pth")
    torch.save({f"module.{key}": value for key, value in weights.items()}, tmp_path / "b.pth")
    arrays = {key: value.numpy() for key, value in weights.items()}
    (tmp_path / "c.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "x"}, protocol=2))
    (tmp_path / "d.pkl").write_bytes(pickle.dumps({"model": weights}))
    once = {value.data_ptr(): (key, value) for key, value in weights.items()}
    safetensors.torch.save_file(dict(once.values()), tmp_path / "e.safetensors")
    for path in tmp_path.iterdir():
        close(load(tiny_config, path), weights, 0)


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
def serving(replies):
    """Answer with each of `replies` in turn, and no length."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0))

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
