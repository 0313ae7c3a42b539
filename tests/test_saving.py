"""A setting survives saving and loading another library's model."""

import copy

import pytest
import torch
from helpers import close, shake

import token_adapter
from token_adapter import InputError
from token_adapter.saving import load_setting, save_setting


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
    (tmp_path / "token_adapter.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer Token Adapter"):
        load_setting(loaded, tmp_path)
