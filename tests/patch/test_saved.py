"""A setting survives saving and loading another library's model."""

import copy
import json

import pytest
import torch

import token_adapter
from tests.support.helpers import close, shake
from tests.support.libraries import VITS
from token_adapter import InputError, study
from token_adapter.patch.apply import load_setting, save_setting, setting_of
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting


def test_save_pretrained_keeps_the_setting_and_says_so(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=32, image_size=48, patch_size=8)
    model, images = shake(transformers.ViTModel(config)), torch.randn(1, 3, 48, 48)
    reduced = copy.deepcopy(token_adapter.apply(model, "lines", l_b=1, l_m=2, r=(0.5, 0.2)))
    token_adapter.remove(model).save_pretrained(tmp_path / "plain")
    with pytest.raises(InputError, match=r"has no token_adapter\.json"):
        load_setting(model, tmp_path / "plain")

    with pytest.warns(UserWarning, match="load_setting"):
        reduced.save_pretrained(tmp_path)
    loaded = transformers.ViTModel.from_pretrained(tmp_path)
    assert not torch.allclose(loaded(images)[0], reduced(images)[0], atol=1e-3)
    close(load_setting(loaded, tmp_path)(images)[0], reduced(images)[0])


@torch.no_grad()
def test_a_calibration_goes_with_it_and_knows_its_weights(tmp_path):
    timm = pytest.importorskip("timm")
    model, other = (
        shake(timm.models.VisionTransformer(48, 8, embed_dim=32, depth=3, num_heads=2))
        for _ in range(2)
    )
    loaded, images = copy.deepcopy(model), list(torch.randn(12, 1, 3, 48, 48))

    def importance(image):
        return model.forward_features(image)[0, 1:, 0].abs().view(6, 6)

    calibration = token_adapter.calibrate(model, images, importance)
    save_setting(token_adapter.apply(model, "focus", l_m=2, calibration=calibration), tmp_path)
    assert not torch.allclose(loaded(images[0]), model(images[0]), atol=1e-3)
    close(load_setting(loaded, tmp_path)(images[0]), model(images[0]), 0.01)
    with pytest.raises(InputError, match="weights"):
        load_setting(other, tmp_path)
    (tmp_path / "token_adapter.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="newer Token Adapter"):
        load_setting(loaded, tmp_path)


def hub_vit():
    return shake(VITS["ViTModel"][0]()), torch.randn(1, 3, 32, 32)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:the setting is saved")
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_tuned_setting_is_saved_and_removed_whole(tmp_path, precision):
    model, images = hub_vit()
    plain, weights = model(images)[0], copy.deepcopy(model.state_dict())
    setting = Setting((Span("lines", l_m=1),), precision=precision, scale=0.5, every_block=True)
    expected = study.Tuned(setting, None, None, 0, [], []).apply(model)(images)[0]
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    close(loaded.state_dict(), weights, 0)
    close(load_setting(loaded, tmp_path)(images)[0], expected, 0)
    assert setting_of(loaded) == setting
    close(token_adapter.remove(model)(images)[0], plain, 0)

    (tmp_path / ".token-adapter-written").unlink()  # as after a download
    model.save_pretrained(tmp_path)
    close(load_setting(loaded, tmp_path)(images)[0], plain, 0)


@torch.no_grad()
def test_a_setting_in_the_first_format_opens(tmp_path):
    span = {"method": "lines", "stage": 3, "l_b": 1, "l_m": 2, "r": [0.5, 0.2], "rp": [0.9, 1.0]}
    span |= {"eject_threshold": 1.0, "restore": "fitted", "selections": 1}
    saved = {"format": 1, "spans": [span], "encoder_r": 0.0, "calibrated": False}
    saved |= {"encoder_method": "lines", "every_block": True}
    saved["int8"] = [f"layers.{index}" for index in range(3)]
    (tmp_path / "token_adapter.json").write_text(json.dumps(saved))
    model, images = hub_vit()
    expected = token_adapter.apply(model, "lines", l_b=1, l_m=2, r=(0.5, 0.2), precision="int8")(
        images
    )
    close(load_setting(token_adapter.remove(model), tmp_path)(images)[0], expected[0], 0)
