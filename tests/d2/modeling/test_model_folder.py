"""Saving loses nothing, and what was saved refuses to be read as anything else."""

import pytest
import torch

from tests.support.helpers import command
from token_adapter import InputError, load_calibration
from token_adapter.cli import train_net
from token_adapter.d2 import Predictor, load_config, load_model

ADAPTER = "MODEL.TOKEN_ADAPTER"
FOCUS = [f"{ADAPTER}.METHOD", "focus", f"{ADAPTER}.L_M", 2]


@pytest.fixture(scope="module")
def focused(tiny_config, scenes, tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "tiny.safetensors"
    command("calibrate", scenes / "images", "--config", tiny_config, "--output", path)
    return [*FOCUS, "MODEL.CALIBRATION", path]


def train(config, folder, *options):
    steps = ["SOLVER.MAX_ITER", 2, "SOLVER.BASE_LR", 0.01, "DATASETS.TEST", []]
    train_net.main([*map(str, ["--config-file", config, "OUTPUT_DIR", folder, *steps, *options])])


@pytest.mark.parametrize("precision", ["int8", "bf16", "fp16"])
def test_a_folder_holds_the_weights_bit_for_bit(tiny_config, focused, tmp_path, precision):
    options = [*focused, "MODEL.PRECISION", precision]
    command("save-model", "--config", tiny_config, "--output", tmp_path / "saved", *options)
    folder = (tmp_path / "saved").rename(tmp_path / "moved")
    expected = torch.load(tiny_config.with_suffix(".pth"))["model"]
    for own in (precision, "fp32"):
        assert Predictor(folder, ["MODEL.PRECISION", own]).cfg.MODEL.TOKEN_ADAPTER.METHOD == "focus"
    saved = torch.load(folder / "weights.pth")["model"]
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weights.pth", "calibration.safetensors"])
def test_zeroed_bytes_are_refused(tiny_config, focused, tmp_path, name):
    command("save-model", "--config", tiny_config, "--output", tmp_path / "saved", *focused)
    with (path := tmp_path / "saved" / name).open("r+b") as file:
        file.seek(path.stat().st_size * 3 // 4)
        file.write(bytes(2048))
    with pytest.raises(InputError, match=name):
        Predictor(tmp_path / "saved")
    if name != "weights.pth":
        with pytest.raises(InputError, match="damaged"):
            load_calibration(path)


def test_a_run_with_focus_loads_and_keeps_its_trained_backbone(
    tiny_config, focused, scenes, tmp_path
):
    train(tiny_config, tmp_path, *focused)
    assert len(Predictor(tmp_path / "model")(scenes / "images/000000.png", 0)["instances"])
    with pytest.raises(SystemExit, match=r"backbone .* was trained too"):
        command("save-head", tmp_path / "model_final.pth", tmp_path / "head.safetensors")

    weights = ["MODEL.WEIGHTS", tmp_path / "model_final.pth"]
    load_model(load_config(tiny_config, weights))
    for key, value in (("INPUT.FORMAT", "BGR"), ("MODEL.MaskDINO.NUM_OBJECT_QUERIES", 10)):
        for config, options in ((tiny_config, weights), (tmp_path / "model", [])):
            with pytest.raises(InputError, match=f"needs {key} .*, but the config has {value}"):
                load_model(load_config(config, [*options, key, value]))


def test_a_segmenter_keeps_its_heads(tiny_segmenter, tmp_path):
    command("save-model", "--config", tiny_segmenter, "--output", tmp_path / "saved")
    with pytest.raises(InputError, match=r"needs MODEL\.SEGMENTER\.HEADS 2"):
        Predictor(tmp_path / "saved", ["MODEL.SEGMENTER.HEADS", 4])


def test_trained_tensors_that_the_config_leaves_unused_are_refused(tiny_config):
    with pytest.raises(InputError, match=r"10 not in the model \(.*qkv\.bias"):
        load_model(load_config(tiny_config, ["MODEL.SWIN.QKV_BIAS", False]))


def test_each_official_instance_checkpoint_has_its_config():
    for name, score, boxes in (("", "52.3", "bitmask"), ("_plain_boxes", "52.1", "no")):
        model = load_config(f"coco/instance/swin_large{name}").MODEL
        assert f"mask{score}ap" in model.WEIGHTS and boxes == model.MaskDINO.INITIALIZE_BOX_TYPE
