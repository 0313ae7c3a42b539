"""Models as transformers saves them: their preprocessing holds, and no tensor is dropped."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.support.helpers import close, shake
from tests.support.hub_models import write_sam
from token_adapter import InputError
from token_adapter.d2 import load_config, load_model, save_model_folder
from token_adapter.d2.checkpoint.pretrained import read_backbone_weights
from token_adapter.d2.modeling.build import load_model_or_backbone
from token_adapter.projects.owl.finder import Finder
from token_adapter.sample.scenes import draw_scene

PHOTO = np.ascontiguousarray(draw_scene(np.random.RandomState(0)).image[:75, :110])
SQUARE = {"height": 64, "width": 64}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return write_sam(tmp_path_factory.mktemp("hub")).parent


def configure(name, weights, *options):
    return load_config(
        f"coco/{name}/vit_base",
        ["MODEL.WEIGHTS", weights, "MODEL.DEVICE", "cpu", "MODEL.CLASSES", ["cat"], *options],
    )


@pytest.mark.parametrize(
    "steps",
    [
        {"do_normalize": False},
        {"image_mean": 0.5, "image_std": [0.5, 0.25, 1.0], "resample": 2},
        {"rescale_factor": 1 / 127.5, "size": {"height": 48, "width": 48}},
    ],
)
@pytest.mark.parametrize("whole", [False, True])
@torch.no_grad()
def test_owls_own_processor_is_followed(hub, tmp_path, steps, whole):
    folder = shutil.copytree(hub / "owl", tmp_path / "owl")
    processor = transformers.OwlViTImageProcessor(**{"size": SQUARE} | steps)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (transformers.OwlViTProcessor(processor, tokenizer) if whole else processor).save_pretrained(
        folder
    )
    inputs = {**tokenizer(["a photo of a cat"], return_tensors="pt")}
    inputs |= processor(PHOTO, return_tensors="pt")
    reference = transformers.OwlViTForObjectDetection.from_pretrained(folder)
    expected = reference(**inputs, interpolate_pos_encoding=True).logits.sigmoid().flatten()

    model = load_model(cfg := configure("owl", folder))
    save_model_folder(model, cfg, tmp_path / "saved")
    for one in (model, load_model(tmp_path / "saved")):
        close(one.normalise(one.prepare(PHOTO)["image"]), inputs["pixel_values"][0])
        close(one([one.prepare(PHOTO)])[0]["instances"].scores, expected.sort(descending=True)[0])
    close(Finder(cfg, str(folder), "MODEL.SAM.FINDER")(PHOTO).scores[0], expected.max())


@pytest.mark.parametrize(
    "steps, options, cause",
    [
        ({"do_center_crop": True}, [], "do_center_crop True"),
        ({"size": {"height": 64, "width": 32}}, [], "has size"),
        ({"resample": 0}, [], "resample 0"),
        ({"image_std": [1, 2]}, [], "is damaged"),
        ({"do_normalize": False}, ["MODEL.PIXEL_MEAN", [9] * 3], r"PIXEL_STD \[255,255,255\]"),
    ],
)
def test_a_step_that_we_lack_or_a_contradiction_is_refused(hub, tmp_path, steps, options, cause):
    folder = shutil.copytree(hub / "owl", tmp_path / "owl")
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": SQUARE} | steps))
    with pytest.raises(InputError, match=cause):
        load_model(configure("owl", folder, "MODEL.OWL.PATCH_SIZE", 8, *options))


@pytest.mark.parametrize(
    "name, extra, cause",
    [
        ("sam", "vision_encoder.layers.0.adapter.down.weight", "would drop.*an adapter"),
        ("sam", "mask_decoder.hf_token.weight", r"would drop \(mask_decoder.hf_token"),
        ("owl", "class_head.dense0.lora_A.weight", "merge_and_unload"),
        ("owl", "layer_norm.bias", "1 tensors of the wrong shape"),
    ],
)
def test_tensors_that_would_be_dropped_are_refused(hub, tmp_path, capfd, name, extra, cause):
    file = shutil.copytree(hub / name, tmp_path / name) / "model.safetensors"
    tensors = safetensors.torch.load_file(hub / name / file.name) | {extra: torch.ones(2)}
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    with pytest.raises(InputError, match=cause):
        load_model(load_config(hub / f"{name}.yaml", ["MODEL.WEIGHTS", file.parent]))
    assert not capfd.readouterr().err


def test_an_adapter_beside_the_weights_is_refused(hub, tmp_path):
    folder = shutil.copytree(hub / "sam", tmp_path / "sam")
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(InputError, match="merge_and_unload"):
        load_model(load_config(hub / "sam.yaml", ["MODEL.WEIGHTS", folder]))


def test_a_bare_checkpoint_is_refused(hub, tmp_path):
    torch.save({"image_encoder.pos_embed": torch.ones(1)}, tmp_path / "sam.pth")
    with pytest.raises(InputError, match=r"a folder that save_pretrained wrote: got .*sam\.pth"):
        load_model(load_config(hub / "sam.yaml", ["MODEL.WEIGHTS", tmp_path / "sam.pth"]))


def test_all_names_that_are_too_long_are_named_at_once(hub):
    names = ["x" * 40, "cat", "y" * 30]
    with pytest.raises(InputError, match=r"x{40}', 'a photo of a y{30}'. Shorten.*CLASS_MAP"):
        load_model(configure("owl", hub / "owl", "MODEL.CLASSES", names))


@pytest.fixture(scope="module")
def swin(tiny_config):
    own = load_config(tiny_config).MODEL.SWIN
    sizes = {"depths": own.DEPTHS, "num_heads": own.NUM_HEADS, "window_size": own.WINDOW_SIZE}
    config = transformers.SwinConfig(embed_dim=own.EMBED_DIM, **sizes)
    return shake(transformers.SwinForImageClassification(config)).eval()


def backbone_config(tiny_config, folder, *options):
    return load_config(
        tiny_config, ["MODEL.WEIGHTS", "", "MODEL.BACKBONE.WEIGHTS", folder, *options]
    )


@pytest.mark.parametrize("form", ["whole", "shards", "bin", "bin shards"])
@torch.no_grad()
def test_a_backbone_loads_in_each_form_with_its_preprocessing(swin, tiny_config, tmp_path, form):
    swin.save_pretrained(tmp_path, max_shard_size="20kB" if "shards" in form else "1GB")
    processor = transformers.ViTImageProcessor(do_resize=False)  # a mean and a deviation of 0.5
    processor.save_pretrained(tmp_path)
    for path in list(tmp_path.glob("model*")) if "bin" in form else ():
        renamed = path.with_name("pytorch_" + path.name.replace("safetensors", "bin"))
        if path.suffix == ".json":
            text = path.read_text().replace('"model-', '"pytorch_model-')
            renamed.write_text(text.replace(".safetensors", ".bin"))
        else:
            torch.save(safetensors.torch.load_file(path), renamed)
        path.unlink()
    model = load_model_or_backbone(backbone_config(tiny_config, tmp_path))
    photo = np.random.RandomState(0).randint(0, 256, (256, 256, 3), np.uint8)
    ours = model.backbone(model.normalise(torch.tensor(photo).permute(2, 0, 1))[None])["res5"]
    expected = swin.swin(**processor(photo, return_tensors="pt")).last_hidden_state
    close(ours.flatten(2).transpose(1, 2), expected, 1e-3)

    imagenet = ["MODEL.PIXEL_MEAN", [123.675, 116.28, 103.53], "MODEL.PIXEL_STD", [58.395] * 3]
    with pytest.raises(InputError, match=r"comes with .*PIXEL_MEAN \[127.5,127.5,127.5\]"):
        load_model_or_backbone(backbone_config(tiny_config, tmp_path, *imagenet))
    if "shards" in form:
        next(tmp_path.glob("*00002-of*")).unlink()
        with pytest.raises(InputError, match=r"lacks the shard .*00002"):
            read_backbone_weights(str(tmp_path))


def test_a_hub_backbone_is_asked_only_for_what_it_has(swin, tmp_path, monkeypatch):
    """A cache of the hub's own layout stands in for the hub."""
    repository, commit = tmp_path / "models--someone--swin", "a" * 40
    swin.save_pretrained(tmp_path / "whole")
    swin.save_pretrained(repository / "snapshots" / commit, max_shard_size="20kB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    close(read_backbone_weights("someone/swin"), read_backbone_weights(str(tmp_path / "whole")), 0)
    with pytest.raises(InputError, match="cannot get someone/other from the model hub"):
        read_backbone_weights("someone/other")


@pytest.mark.parametrize("revision", ["", "@" + "a" * 40])
def test_a_cached_model_starts_without_asking_the_hub(hub, tmp_path, monkeypatch, revision):
    repository = tmp_path / "models--someone--owl"
    snapshot = shutil.copytree(hub / "owl", repository / "snapshots" / ("a" * 40))
    transformers.OwlViTImageProcessor(size=SQUARE).save_pretrained(snapshot)
    if not revision:
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("it asked the hub"))
    model = load_model(cfg := configure("owl", f"someone/owl{revision}"))
    save_model_folder(model, cfg, tmp_path / "saved")
    close(load_model(tmp_path / "saved").state_dict(), model.state_dict(), 0)


def test_an_error_of_the_hub_keeps_its_cause(monkeypatch):
    def fail(*_, **__):
        raise LocalEntryNotFoundError("not found") from OSError("certificate has expired")

    monkeypatch.setattr("token_adapter.d2.checkpoint.repository.hf_hub_download", fail)
    with pytest.raises(InputError, match=r"certificate has expired.*MODEL\.WEIGHTS that/folder"):
        load_model(configure("owl", "someone/owl"))
