import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Without a GPU the kernels run under Triton's interpreter, which is chosen on import.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("TOKEN_ADAPTER_TEST_DATA")
    if not folder:
        pytest.skip("set TOKEN_ADAPTER_TEST_DATA to the folder of reference outputs and photos")
    return Path(folder)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Five sample scenes, registered as `tiny_scenes`."""
    # Imported here, so that the tests of the library run without Detectron2.
    from token_adapter.d2.data.coco_format import register_coco_format
    from token_adapter.d2.data.own_data import scene_files
    from token_adapter.sample.dataset import CATEGORIES, write_scenes

    folder = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(folder, seed=7, count=5)
    register_coco_format("tiny_scenes", scene_files(folder), CATEGORIES)
    return folder


@pytest.fixture(scope="session")
def tiny_config(scenes, tmp_path_factory):
    """The YAML file of a tiny panoptic MaskDINO, with random weights beside it."""
    from tests.support.helpers import TINY_YAML, shake
    from token_adapter.d2.config.loading import find_config
    from token_adapter.d2.modeling.build import build_untrained
    from token_adapter.d2.modeling.config import load_config

    path = tmp_path_factory.mktemp("tiny") / "tiny.yaml"
    weights = path.with_suffix(".pth")
    path.write_text(TINY_YAML.format(base=find_config("sample/panoptic"), weights=weights))
    torch.manual_seed(0)
    model = shake(build_untrained(load_config(path)))
    model.sem_seg_head.predictor.class_embed.bias.data.fill_(-2)
    torch.save({"model": model.state_dict()}, weights)
    return path


@pytest.fixture(scope="session")
def tiny_segmenter(tmp_path_factory):
    """The `variant.yml` of a tiny Segmenter, with random weights beside it."""
    from tests.support.helpers import TINY_VARIANT, shake
    from token_adapter.d2.modeling.build import build_untrained
    from token_adapter.d2.modeling.config import load_config

    path = tmp_path_factory.mktemp("segmenter") / "variant.yml"
    path.write_text(TINY_VARIANT)
    torch.manual_seed(0)
    model = shake(build_untrained(load_config(path)))
    torch.save({"model": model.state_dict()}, path.with_name("checkpoint.pth"))
    return path


@pytest.fixture(scope="session")
def trained_config(tiny_config, tmp_path_factory):
    """The tiny MaskDINO, fitted to the five scenes until its scores are well above zero."""
    from filelock import FileLock

    from tests.support.helpers import QUICK_TRAINING
    from token_adapter.cli import train_net

    # The workers of one run share the folder above their own, so only the first trains.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained-once"
    weights = folder / "model_final.pth"
    with FileLock(folder.with_suffix(".lock")):
        if not weights.exists():
            arguments = ["--config-file", tiny_config, "OUTPUT_DIR", folder, *QUICK_TRAINING]
            train_net.main(list(map(str, arguments)))
    path = tmp_path_factory.mktemp("trained") / "trained.yaml"
    path.write_text(f"_BASE_: {tiny_config}\nMODEL: {{WEIGHTS: {weights}}}")
    return path


@pytest.fixture
def overflowing(trained_config, tmp_path):
    """The same model: a norm undoes this factor, but only after fp16 has overflowed."""
    from token_adapter.d2 import load_model

    weights = load_model(trained_config).state_dict()
    for name in ("weight", "bias"):
        weights[f"sem_seg_head.pixel_decoder.input_proj.0.0.{name}"] *= 2.0**16
    torch.save({"model": weights}, tmp_path / "large.pth")
    return ["MODEL.WEIGHTS", tmp_path / "large.pth"]
