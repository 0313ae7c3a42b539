"""Every Python example in the manual runs, as it is written, on small models."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import timm
import torch
import transformers
from detectron2.config import get_cfg
from PIL import Image

import token_adapter
from tests.support.deformable import mask2former
from tests.support.helpers import ROOT, command, shake
from token_adapter import d2
from token_adapter.patch.apply import setting_of
from token_adapter.reduction import methods
from token_adapter.study import candidates, search

EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


def segmenter():
    """A ViT of 12 blocks whose `logits` are a map of classes."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
    model = shake(transformers.ViTModel(transformers.ViTConfig(image_size=48, **sizes)))
    model.register_forward_hook(as_map)
    return model


def as_map(model, images, output):
    output.logits = output.last_hidden_state[:, 1:, :3].transpose(1, 2).unflatten(2, (6, 6))


def small_swin(name, create=timm.create_model, **_):
    return create(name, embed_dim=8, num_heads=(1, 1, 1, 1))


def small_mask2former(name):
    model = mask2former()
    model.name_or_path = name
    return model


SMALL_DOWNLOADS = {
    "Mask2FormerForUniversalSegmentation": small_mask2former,
    "AutoImageProcessor": lambda _: transformers.Mask2FormerImageProcessor(
        size={"height": 64, "width": 64}
    ),
}


@pytest.fixture
def names(tiny_config, scenes, tmp_path, monkeypatch):
    """What the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm, "create_model", small_swin)
    for loader, load in SMALL_DOWNLOADS.items():
        monkeypatch.setattr(getattr(transformers, loader), "from_pretrained", load)
    load_config = d2.load_config
    monkeypatch.setattr(d2, "load_config", lambda _, keys: load_config(tiny_config, smaller(keys)))
    monkeypatch.setattr(candidates, "GRID", [(0.5, 0.5)])
    monkeypatch.setattr(search, "REFINEMENTS", 0)
    monkeypatch.setitem(methods.METHODS, "pairs", None)  # so that it is removed afterwards
    del methods.METHODS["pairs"]
    Path("photos").symlink_to(scenes / "images")
    Image.open("photos/000000.png").save("photo.jpg")
    models = {"model": segmenter(), "cfg": get_cfg()}
    return models | {"token_adapter": token_adapter, "images": [*torch.randn(4, 1, 3, 48, 48)]}


def smaller(overrides):
    return [1 if value == 15 else value for value in overrides]


def pairs_reduce(names):
    model, image = token_adapter.apply(names["model"], "pairs", l_m=2), names["images"][0]
    return not torch.allclose(model(image).logits, token_adapter.remove(model)(image).logits)


def peer_runs(names):
    names["patch_with_their_method"] = lambda backbone: None
    model = d2.Predictor(names["config"]).model
    return "instances" in names["theirs"](model)({"image": torch.zeros(3, 32, 32)})


def serves(names):
    def post(body):
        connection = HTTPConnection(*server.server_address, timeout=60)
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, json.load(response)

    photo = Path("photo.jpg").read_bytes()
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), names["Handler"]) as server,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(server.serve_forever, 0.01)
        try:
            first, second, junk = pool.map(post, [photo, photo, b"junk"])
        finally:
            server.shutdown()
    return first == second and first[0] == 200 and "annotations" in first[1] and junk[0] == 400


# By a piece of each example, what it must have done.
OUTCOMES = {
    "Mask2FormerForUniversalSegmentation": lambda n: "pixels and the instances" in n["log"].text,
    "timm.create_model(": lambda n: "overlap of the class probabilities" in n["log"].text,
    "token_adapter.calibrate(": lambda n: setting_of(n["model"]).needs_calibration,
    "register_method(": pairs_reduce,
    "load_model(cfg)": lambda n: n["result"]["instances"].image_size == (384, 512),
    "serve_forever": serves,
    "drawn.jpg": lambda n: Path("drawn.jpg").exists() and len(n["results"]) == 2,
    "InferenceSession(": lambda n: len(n["names"]) == len(n["masks"]) > 0,
    "add_token_adapter_config(": lambda n: n["cfg"].MODEL.TOKEN_ADAPTER.L_M == 0,
    "def theirs(": peer_runs,
    "study.tune(": lambda n: setting_of(n["model"]) == n["tuned"].choice,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_does_what_it_says(name, names, tiny_config, caplog):
    caplog.set_level("INFO", "token_adapter")
    code, names["config"], names["log"] = EXAMPLES[name], tiny_config, caplog
    if "shipped/" in code:
        command("save-model", "--config", tiny_config, "--output", "shipped")
    if "model.onnx" in code:
        options = ["--scope", "ready", "--threshold", 0, "--output", "model.onnx"]
        command("export", "photo.jpg", "--config", tiny_config, *options)
    exec(code, names)
    (outcome,) = (check for piece, check in OUTCOMES.items() if piece in code)
    assert outcome(names)


@pytest.mark.parametrize(
    "page",
    ["README.md", "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: Path(page).stem,
)
def test_the_files_that_a_page_names_exist(page):
    text, page = (ROOT / page).read_text(), ROOT / page
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    named = re.findall(r"(?<![\w/])(\w+/[\w/]+\.py)\b", text)
    missing = [
        path
        for path in named
        if not any((ROOT / top / path).exists() for top in ("", "token_adapter"))
    ]
    assert [path for path in missing if not path.startswith(("path/", "tools/"))] == []
