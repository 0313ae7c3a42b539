import functools
import http.server
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import close

from token_adapter import InputError
from token_adapter.d2 import load_config, load_model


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


def test_a_url_loads_and_a_cut_download_leaves_nothing(tiny_config, weights, tmp_path, monkeypatch):
    class Handler(http.server.SimpleHTTPRequestHandler):
        limit = 1000

        def copyfile(self, source, target):
            target.write(source.read(Handler.limit))

    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    handler = functools.partial(Handler, directory=tiny_config.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/tiny.pth"
        try:
            with pytest.raises(InputError, match="cannot download"):
                load(tiny_config, url)
            assert not list(tmp_path.rglob("tiny.pth"))
            Handler.limit = -1
            close(load(tiny_config, url), weights, 0)
        finally:
            server.shutdown()
