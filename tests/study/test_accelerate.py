"""`accelerate`, on a clock that counts the rows that go through the blocks."""

import copy
import logging

import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional as F

import token_adapter
from tests.support.helpers import shake
from tests.support.hub_models import write_sam
from tests.support.libraries import SWINS, VITS
from token_adapter import InputError, Setting
from token_adapter.blocks.view import BlockView
from token_adapter.io.photos import PACKAGED_PHOTOS
from token_adapter.measure import timer
from token_adapter.ops import int8
from token_adapter.patch.apply import setting_of
from token_adapter.study import candidates, search
from token_adapter.study.agreement import judge_of
from token_adapter.study.inputs import Feeder, packaged_photos

IMAGES = list(torch.randn(8, 1, 3, 48, 48, generator=torch.Generator().manual_seed(0)))
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "patch_size": 8}
CONFIG = transformers.ViTConfig(image_size=48, num_hidden_layers=3, num_labels=5, **SIZES)


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """A row costs 1 in our block, half of that in int8, and 1.25 in the library's."""
    now, costs, ours = [0.0], {"int8": 0.5, "library": 1.25}, BlockView.after_attention

    def counted(view, tokens, attended):
        now[0] += tokens[..., 0].numel() * (
            costs["int8"] if int8.is_enabled(view.projection) else 1
        )
        return ours(view, tokens, attended)

    def count(module, inputs):
        if type(module).__name__.endswith("MLP"):
            now[0] += inputs[0][..., 0].numel() * costs["library"]

    monkeypatch.setattr(BlockView, "after_attention", counted)
    monkeypatch.setattr(timer, "clock", lambda: now[0] / 1e5)
    monkeypatch.setattr(candidates, "GRID", [(0, 0.5), (0.5, 0.3), (0.75, 0.2)])
    monkeypatch.setattr(search, "REFINEMENTS", 0)
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield costs


@pytest.fixture
def model():
    return shake(transformers.ViTModel(CONFIG))


@torch.no_grad()
def class_tokens(model):
    images = torch.randn(8, 3, 48, 48, generator=torch.Generator().manual_seed(1))
    return model(images).last_hidden_state[:, 0]


@pytest.mark.parametrize("speedup, precision", [(1.2, "fp32"), (2, "int8")])
def test_the_cheapest_losses_come_first(model, speedup, precision):
    assert token_adapter.accelerate(model.train(), speedup, IMAGES) is model and model.training
    assert setting_of(model) == Setting(precision=precision, every_block=True)
    assert not any("forward" in vars(part) for part in token_adapter.remove(model).modules())


def test_embeddings_are_kept_or_the_wish_is_declined(model, caplog):
    before = class_tokens(model)
    with pytest.raises(InputError, match=r"6x is out of reach .* at most 3 of cosine .* 2\.\d\dx"):
        token_adapter.accelerate(model, 6, IMAGES)
    assert setting_of(model) == Setting() and torch.equal(class_tokens(model), before)

    token_adapter.accelerate(model, photos=IMAGES)
    assert F.cosine_similarity(class_tokens(model), before).mean() > 0.97
    assert "x as fast. The cosine of the embeddings is 9" in caplog.text

    token_adapter.accelerate(model, 6, IMAGES, max_drop=100)
    assert (
        setting_of(model).spans and F.cosine_similarity(class_tokens(model), before).mean() < 0.97
    )


def test_it_never_leaves_a_model_slower_than_it_came(model, costs, caplog):
    costs.update(library=0.1)
    token_adapter.accelerate(model, photos=IMAGES)
    assert setting_of(model) == Setting() and "unreduced: 1.00x" in caplog.text

    costs.update(library=1.25)
    own = setting_of(token_adapter.apply(model, "adaptive", l_m=3, r=0.7, precision="int8"))
    assert setting_of(token_adapter.accelerate(model, 1.2, IMAGES, max_drop=100)) == own
    with pytest.raises(InputError, match=r"present setting .* but loses"):
        token_adapter.accelerate(model, 1.2, IMAGES)
    assert setting_of(model) == own


def test_an_importance_brings_focus(model, monkeypatch):
    def importance(images):
        return model(images).last_hidden_state[0, 1:, 0].view(6, 6).abs()

    tried, first = set(), candidates.Candidates.first
    monkeypatch.setattr(
        candidates.Candidates, "first", lambda c, *a: tried.update(c.methods) or first(c, *a)
    )
    token_adapter.accelerate(model, 3, IMAGES, importance, "int8", max_drop=100)
    assert tried == {"adaptive", "focus"} and int8.is_enabled(model)


@pytest.mark.parametrize("kind", ["none", "folder", "paths", "pictures"])
def test_a_pipeline_takes_photos_in_any_form(kind, caplog):
    processor = transformers.ViTImageProcessor(size={"height": 48, "width": 48})
    model, paths = (
        shake(transformers.ViTForImageClassification(CONFIG)),
        sorted(PACKAGED_PHOTOS.glob("*.jpg")),
    )
    pipeline = transformers.pipeline(
        "image-classification", model, image_processor=processor, device="cpu"
    )
    photos = {
        "none": (),
        "folder": str(PACKAGED_PHOTOS),
        "paths": paths,
        "pictures": [*map(Image.open, paths)],
    }
    before = pipeline(str(paths[0]))[0]
    with caplog.at_level(logging.INFO):
        assert token_adapter.accelerate(pipeline, 2, photos[kind]) is pipeline
    assert int8.is_enabled(model) and "overlap of the class probabilities" in caplog.text
    assert pipeline(str(paths[0]))[0] == pytest.approx(before, abs=0.05)


def test_a_fine_tuned_detector_keeps_its_objects(tmp_path, caplog):
    write_sam(tmp_path)
    square = {"height": 64, "width": 64}
    transformers.OwlViTImageProcessor(size=square).save_pretrained(tmp_path / "owl")
    model = transformers.OwlViTForObjectDetection.from_pretrained(tmp_path / "owl")
    original = copy.deepcopy(model)
    token_adapter.accelerate(model)
    assert int8.is_enabled(model) and "agreement of the detections" in caplog.text
    inputs = {"pixel_values": torch.randn(1, 3, 64, 64), "input_ids": torch.tensor([[53, 30, 54]])}
    with torch.no_grad():
        before, after = (one(**inputs).logits.sigmoid() > 0.5 for one in (original, model))
    assert before.any() and (before & after).sum() >= 0.8 * (before | after).sum()


@torch.no_grad()
def test_masks_are_judged_by_their_overlap(tmp_path):
    write_sam(tmp_path)
    sizes = {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}
    transformers.SamImageProcessor(**sizes).save_pretrained(tmp_path / "sam")
    feeder = Feeder(model := transformers.SamModel.from_pretrained(tmp_path / "sam"))
    output = feeder.call(model, given := feeder.input_of(packaged_photos()[0]))
    output.iou_scores.fill_(1)
    output.pred_masks.fill_(1)
    metric = judge_of(model, given, output).metric
    truth = metric.as_truth(output)
    output.pred_masks[..., :4] = -1  # of 32 columns
    assert metric.score([metric.match(output, truth)], torch.ones(1, 1)) == pytest.approx(87.5)


@torch.no_grad()
@pytest.mark.parametrize("name", [name for name in SWINS | VITS if "timm" in name])
def test_timm_models_take_photos_as_they_were_trained(name):
    feeder = Feeder(model := (SWINS | VITS)[name][0]().eval())
    output = feeder.call(model, given := feeder.input_of(packaged_photos()[0]))
    metric = judge_of(model, given, output).metric
    same = metric.match(output, metric.as_truth(output))
    assert metric.score([same], torch.ones(1, 1)) == pytest.approx(100, abs=0.01)


def test_bad_wishes_and_models_without_preprocessing_are_refused(model):
    with pytest.raises(InputError, match="1 or more"):
        token_adapter.accelerate(model, float("nan"))
    with pytest.raises(InputError, match="some of its inputs"):
        token_adapter.accelerate(torch.nn.Sequential(model))
