"""`accelerate`, on a clock that counts the rows that go through the blocks."""

import copy
import logging
import re

import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional as F

import token_adapter
from tests.support.deformable import grounding_dino, mask2former, oneformer, padded_batch
from tests.support.helpers import shake
from tests.support.hub_models import write_sam
from tests.support.libraries import SWINS, VITS
from token_adapter import InputError, Setting
from token_adapter.blocks.encoder import EncoderView
from token_adapter.blocks.view import View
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
    now, costs, ours = [0.0], {"int8": 0.5, "library": 1.25}, View.after_attention

    def counted(view, tokens, attended):
        now[0] += tokens[..., 0].numel() * (
            costs["int8"] if int8.is_enabled(view.projection) else 1
        )
        return ours(view, tokens, attended)

    def counted_queries(view, tokens):
        now[0] += tokens[..., 0].numel() * (costs["int8"] if int8.is_enabled(view.mlp.fc1) else 1)
        return view.mlp(tokens)

    def count(module, inputs):
        if type(module).__name__.endswith("MLP"):
            now[0] += inputs[0][..., 0].numel() * costs["library"]
        if isinstance(module, torch.nn.Linear) and module.out_features == 48:  # an encoder's fc1
            now[0] += inputs[0][..., 0].numel() * costs["library"]

    monkeypatch.setattr(View, "after_attention", counted)
    monkeypatch.setattr(EncoderView, "feed_forward", counted_queries)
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


def test_it_shows_progress_then_what_it_tried_and_why_it_chose_so(model, capsys):
    token_adapter.accelerate(model, photos=IMAGES)
    progress, table = capsys.readouterr().err.split("setting: verdict\n")
    assert "may lose 3 of 100 in the cosine" in progress
    assert re.search(r"^Screening .*, on 4 images$", progress, re.M)
    rows = re.findall(r"^ *([\d.]+)x +([\d.]+) +\d+  (.*): (.*)$", table, re.M)
    rows = {name: (float(speed), float(loss), verdict) for speed, loss, name, verdict in rows}
    assert rows["our operations"] == (1.25, 0, "slower than the choice")
    assert rows["int8"][0] == 2.5 and 0 < rows["int8"][1] < 3
    too_lossy = {verdict for _, loss, verdict in rows.values() if loss > 3}
    assert too_lossy == {"loses too much"}
    chosen = setting_of(model).name
    assert rows[chosen][2] == "chosen"
    assert f"Chose {chosen}, the fastest setting that loses at most 3" in table


def test_a_model_that_stays_as_it_came_says_why_and_saves_that(model, costs, capsys, tmp_path):
    costs.update(library=0.1)
    token_adapter.accelerate(model, photos=IMAGES).save_pretrained(tmp_path)
    told = capsys.readouterr().err
    assert "int8: no faster" in told and "Nothing is changed, since no setting" in told
    loaded = token_adapter.apply(type(model).from_pretrained(tmp_path), l_m=1)
    assert setting_of(token_adapter.load_setting(loaded, tmp_path)) == Setting()


def test_a_model_built_from_a_config_takes_a_processor(capsys):
    model, paths = mask2former("resnet"), sorted(PACKAGED_PHOTOS.glob("*.jpg"))
    with pytest.raises(InputError, match=r"built from a config.* processor="):
        token_adapter.accelerate(model, photos=paths)
    processor = transformers.Mask2FormerImageProcessor(size={"height": 64, "width": 64})
    token_adapter.accelerate(model, photos=paths, max_drop=100, processor=processor)
    assert int8.is_enabled(model) and setting_of(model).encoder_r
    assert "the pixels and the instances" in capsys.readouterr().err


@torch.no_grad()
def test_a_segmenter_is_judged_on_its_instances_too():
    model = mask2former()
    given = {"pixel_values": torch.zeros(1, 3, 128, 128)}
    output = model(**given)
    classes, masks = output.class_queries_logits[0], output.masks_queries_logits[0]
    classes.fill_(-20)[:3, 0], classes[3:, -1] = 20, 20  # three objects of one class
    masks.fill_(-20)
    for index in range(3):
        masks[index, 4 * index : 4 * index + 4] = 20
    judge = judge_of(model, given, output)
    truth, pixels = judge.metric.as_truth(output), judge.metric.as_truth(output)[0]

    def loss():
        return 100 - judge.metric.score([judge.metric.match(output, truth)], torch.ones(1, 1))

    assert loss() == pytest.approx(0, abs=1e-3)
    masks[0, 4:8], classes[1, -1] = 20, 60  # the first takes the second's pixels
    assert torch.equal(judge.metric.as_truth(output)[0], pixels) and loss() > 2 * judge.max_drop
    classes[:, 0], classes[:, 1] = -20, 20
    assert loss() == pytest.approx(100)


@torch.no_grad()
def test_a_detectors_phrases_are_its_classes():
    model = grounding_dino()
    output = model(**(given := padded_batch(model)))
    output.logits.fill_(-20)[0, 0, 3] = 20  # the first word of the second phrase
    metric = judge_of(model, given, output).metric
    truth = metric.as_truth(output)
    for token, expected in ((4, 100), (1, 0)):
        output.logits.fill_(-20)[0, 0, token] = 20
        score = metric.score([metric.match(output, truth)], torch.ones(1, 1))
        assert score == pytest.approx(expected, abs=1e-3)


@torch.no_grad()
def test_photos_get_the_prompts_that_a_model_needs(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "person", "the", "task", "is", "panoptic"]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    sizes, photo = {"size": {"height": 128, "width": 128}}, packaged_photos()[0]
    images = transformers.GroundingDinoImageProcessor(**sizes)
    processor = transformers.GroundingDinoProcessor(images, tokenizer)
    feeder = Feeder(model := grounding_dino(), processor=processor)
    assert feeder.call(model, feeder.input_of(photo)).input_ids[0, :3].tolist() == [2, 5, 4]

    (tmp_path / "classes.json").write_text('{"0": {"isthing": 1, "name": "person"}}')
    sizes |= {"repo_path": str(tmp_path), "class_info_file": "classes.json", "num_text": 2}
    images = transformers.OneFormerImageProcessor(**sizes)
    processor = transformers.OneFormerProcessor(images, tokenizer, task_seq_length=8)
    feeder = Feeder(model := oneformer(task_seq_len=8), processor=processor)
    given = feeder.input_of(photo)
    expected = feeder.processor(Image.fromarray(photo), ["panoptic"], return_tensors="pt")
    assert torch.equal(given["task_inputs"], expected["task_inputs"])
    assert feeder.call(model, given).masks_queries_logits.shape == (1, 7, 32, 32)

    feeder = Feeder(
        torch.nn.Conv2d(3, 3, 1), processor=lambda picture: torch.ones(3, *picture.size)
    )
    assert feeder.input_of(photo).shape == (1, 3, *photo.shape[1::-1])


def test_an_importance_brings_focus(model, capsys):
    def importance(images):
        return model(images).last_hidden_state[0, 1:, 0].view(6, 6).abs()

    token_adapter.accelerate(model, 3, IMAGES, importance, "int8", max_drop=100)
    table = capsys.readouterr().err.split("setting: verdict")[1]
    assert "adaptive" in table and "focus" in table and int8.is_enabled(model)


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
