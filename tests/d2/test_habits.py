"""What the original's users type and call works, or is refused with the way that does."""

import pytest
import torch

from tests.support.helpers import command
from token_adapter import InputError
from token_adapter.cli import train_net
from token_adapter.d2 import Predictor


@pytest.fixture(scope="module")
def predictor(tiny_config):
    return Predictor(tiny_config)


def test_the_originals_flags_are_taken_and_a_cap_over_100_is_printed(tiny_config, tmp_path, capsys):
    words = ["--eval_only", "--EVAL_FLAG", 1, "--num-gpus", 1, "--config-file", tiny_config]
    words += ["OUTPUT_DIR", tmp_path, "TEST.MAX_IMAGES", 1, "TEST.DETECTIONS_PER_IMAGE", 150]
    train_net.main(list(map(str, words)))
    assert "mask AP@150" in capsys.readouterr().out and not list(tmp_path.glob("*.pth"))
    assert "AP@150" in (tmp_path / "runs.csv").read_text()


@torch.no_grad()
def test_the_head_called_as_the_originals_names_the_call_that_works(predictor):
    model, images = predictor.model, torch.zeros(1, 3, 64, 64)
    features = model.backbone(images)
    with pytest.raises(InputError, match=r"model\.network\(\)\(images\)"):
        model.sem_seg_head(features)[0]["pred_logits"]
    with pytest.raises(InputError, match=r"model\.network\(\)\(images\)"):
        model.sem_seg_head(features, targets=[])
    assert model.network()(images)["pred_masks"].shape == (1, 20, 16, 16)


def test_a_trace_of_the_model_names_the_export(predictor):
    class Masks(torch.nn.Sequential):
        def forward(self, image):
            return self[0]([{"image": image}])[0]["instances"].pred_masks

    with pytest.raises(InputError, match="token-adapter export"):
        torch.jit.trace(Masks(predictor.model), torch.zeros(3, 64, 64))


def test_inputs_of_the_wrong_kind_are_told_what_is_taken(predictor, scenes, tmp_path):
    with pytest.raises(InputError, match="not a picture such as JPEG or PNG"):
        predictor(b"junk")
    (tmp_path / "000000.txt").write_text("0 0.5 0.5 0.2 0.2")
    words = ["--config", "coco/sam/vit_base", "--output", tmp_path / "masks", "--boxes", tmp_path]
    with pytest.raises(SystemExit, match="one JSON file in COCO's format: convert YOLO or VOC"):
        command("predict", scenes / "images", *words)
