"""OWL-ViT and SAM against transformers' own processors, models and post-processing."""

import json
import sys

import numpy as np
import pytest
import torch
from detectron2.structures import BoxMode

import token_adapter
from tests.support.helpers import close, evaluate, reduce
from token_adapter import InputError, cli
from token_adapter.d2 import load_config
from token_adapter.d2.engine.loop import InferenceLoop, predictions
from token_adapter.d2.engine.prediction import Prediction
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.modeling.build import build_untrained
from token_adapter.d2.modeling.hook import attach
from token_adapter.projects.boundaries import region_importance
from token_adapter.projects.owl.postprocess import distinct_objects
from token_adapter.sample.scenes import draw_scene

transformers = pytest.importorskip("transformers")

NAMES = ["cat", "red ball", "dog"]
BOXES = [[5, 8, 60, 40], [30, 2, 100, 70], [0, 0, 9, 9]]
RECORD = {
    "annotations": [
        {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": index, "iscrowd": index == 3}
        for index, box in enumerate([*BOXES, [1, 1, 5, 5]])
    ]
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.support.hub_models import write_sam

    return write_sam(tmp_path_factory.mktemp("hub")).parent


@pytest.fixture(scope="module")
def photo():
    return np.ascontiguousarray(draw_scene(np.random.RandomState(0)).image[:75, :110])


def build(folder, name, *options):
    return build_untrained(load_config(folder / f"{name}.yaml", ["MODEL.CLASSES", NAMES, *options]))


@pytest.mark.parametrize("scale, side", [(1, 64), (0.7, 48)])
@torch.no_grad()
def test_owl_equals_transformers(folder, photo, scale, side):
    model = build(folder, "owl", "INPUT.SCALE_TEST", scale)
    ours = model([model.prepare(photo)])[0]["instances"]

    processor = transformers.OwlViTImageProcessor(size={"height": side, "width": side})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "owl")
    text = tokenizer([f"a photo of a {name}" for name in NAMES], padding=True, return_tensors="pt")
    reference = transformers.OwlViTForObjectDetection.from_pretrained(folder / "owl")
    raw = reference(**text, **processor(photo, return_tensors="pt"), interpolate_pos_encoding=True)
    boxes = processor.post_process_object_detection(raw, -1, [photo.shape[:2]])[0]["boxes"]
    scores, pairs = raw.logits.sigmoid().flatten().topk(100)
    close(ours.scores, scores)
    close(ours.pred_classes[:20], pairs[:20] % 3)
    close(ours.pred_boxes.tensor[:20], boxes[pairs[:20] // 3], 1e-3)

    best = raw.logits[0].amax(dim=1).view(side // 8, -1)
    expected = (best - float(np.percentile(best, 70))).clamp(min=0) ** 2
    close(model.importance(model.prepare(photo)), expected, 1e-3)
    model.sem_seg_head.classes.logit_shift.bias -= 100
    model.sem_seg_head.classes.logit_scale.bias += 5
    assert not model.importance(model.prepare(photo)).any()


@torch.no_grad()
def test_sam_equals_transformers(folder, photo):
    model = build(folder, "sam")
    ours = model([model.prepare.of_record(photo, RECORD)])[0]["instances"]

    square = {"height": 64, "width": 64}
    images = transformers.SamImageProcessor(size={"longest_edge": 64}, pad_size=square)
    processor = transformers.SamProcessor(images)
    given = processor(photo, input_boxes=[BOXES], return_tensors="pt")
    raw = transformers.SamModel.from_pretrained(folder / "sam")(**given, multimask_output=False)
    sizes = given.original_sizes, given.reshaped_input_sizes
    masks = processor.post_process_masks(raw.pred_masks, *sizes)[0][:, 0]
    assert 0.05 < masks.float().mean() < 0.95
    assert (ours.pred_masks != masks).sum() <= 3
    close(ours.scores, raw.iou_scores.flatten())
    assert ours.pred_classes.tolist() == [0, 1, 2] and ours.pred_boxes.tensor.tolist() == BOXES


def test_sam_takes_smaller_inputs_other_output_sizes_and_no_prompts(folder, photo):
    model = build(folder, "sam")
    item = model.scaled(model.prepare.of_record(photo, RECORD), 0.7)
    assert model.preprocess([item]).tensor.shape[2:] == (48, 48) and item["scale"] == 0.75
    assert model.importance(item).shape == (24, 24)
    doubled = model([item | {"height": 150, "width": 220}])[0]["instances"]
    assert (doubled.pred_boxes.tensor / 2).tolist() == BOXES
    masks = model([item])[0]["instances"].pred_masks
    assert (doubled.pred_masks[:, ::2, ::2] == masks).float().mean() > 0.9
    empty = model.prepare.of_record(photo, {"annotations": []})
    assert model([empty])[0]["instances"].pred_masks.shape == (0, 75, 110)
    assert not model.importance(empty).any()


def test_sam_is_prompted_with_what_owl_finds(folder, photo):
    owl, sam = build(folder, "owl"), build(folder, "sam")
    scores = sam.prepare(photo)["candidates"].scores
    for threshold in (0.0, float(scores[:2].mean())):
        boxes, masks = (shown_instances(model, photo, threshold) for model in (owl, sam))
        boxes.pred_boxes.clip(boxes.image_size)
        close(masks.pred_boxes.tensor, boxes.pred_boxes.tensor, 1e-3)
        close(masks.scores, boxes.scores)
        assert masks.pred_classes.tolist() == boxes.pred_classes.tolist() and len(boxes)


def test_a_repeated_box_is_dropped_whatever_its_name():
    boxes = torch.tensor([[0.5, 0.5, 0.4, 0.4], [0.52, 0.5, 0.4, 0.4], [0.5, 0.5, 0.1, 0.1]])
    scores, classes, _ = distinct_objects(torch.tensor([[1.0, 0], [0, 2], [0, -1]]), boxes, 10)
    close(scores, torch.tensor([2, -torch.inf, 0]).sigmoid())
    assert classes.tolist() == [1, 0, 0]


def test_boundaries_of_small_regions_matter_most():
    regions = torch.zeros(2, 30, 30, dtype=torch.bool)
    regions[0, 2:6, 2:6] = regions[1, 10:26, 10:26] = True
    weights = region_importance(regions, reach=1)
    places = [(2, 2), (1, 1), (10, 15), (18, 18), (0, 20)]
    assert [float(weights[place]) for place in places] == [1 / 4, 1 / 4, 1 / 16, 0, 0]


@pytest.mark.parametrize(
    "options, message",
    [
        (["MODEL.WEIGHTS", "{}/sam"], "holds a sam model"),
        (["MODEL.WEIGHTS", "{}"], "a folder that save_pretrained wrote"),
        (["MODEL.WEIGHTS", "{}/owl.yaml"], "a hub model, or a folder"),
        (["MODEL.WEIGHTS", "someone/absent"], "from the model hub.*MODEL.WEIGHTS that/folder"),
        (["MODEL.CLASSES", f"[{'x' * 40}]"], "at most 32 tokens"),
        (["MODEL.OWL.PATCH_SIZE", "16"], "PATCH_SIZE must be 8"),
        (["INPUT.MAX_SIZE_TEST", "60"], "multiple of the patch size"),
    ],
)
def test_bad_settings_get_one_line(folder, monkeypatch, options, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=message) as caught:
        build(folder, "owl", *(option.format(folder) for option in options))
    assert "\n" not in str(caught.value)


def test_missing_transformers_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        build(folder, "sam")


@pytest.mark.parametrize("name", ["owl", "sam"])
def test_the_commands_take_them(folder, scenes, tmp_path, name):
    config, photo = folder / f"{name}.yaml", scenes / "images/000000.png"
    reduced = ["MODEL.TOKEN_ADAPTER.L_M", 2, "OUTPUT_DIR", tmp_path]
    results = evaluate(config, tmp_path, "DATASETS.TEST", ["tiny_scenes"], *reduced)
    assert "AP" in results["bbox" if name == "owl" else "segm"]
    for words in (
        ["predict", photo, "--find", "cat, red ball", "--output", tmp_path / "out"],
        ["visualize", photo, "--ratio", 0.3, "--output", tmp_path / "tokens.png"],
        ["benchmark", "--repeats", 1, "--scope", "model"],
    ):
        cli.main(list(map(str, [*words, "--config", config, "MODEL.CLASSES", NAMES, *reduced])))
    found = json.loads((tmp_path / "out/instances.json").read_text())
    assert [category["name"] for category in found["categories"]] == ["cat", "red ball"]
    assert ("segmentation" in found["annotations"][0]) == (name == "sam")
    whole, fewer = json.loads((tmp_path / "benchmark.json").read_text())["results"]
    assert fewer["gflops_per_image"] != whole["gflops_per_image"]
    assert (tmp_path / "tokens.png").exists()


def test_the_real_owl_scores_as_transformers_does(test_data, tmp_path):
    files = ["DATASETS.TEST_FILES.IMAGES", test_data / "data/coco/val2017", "TEST.MAX_IMAGES", 3]
    labels = test_data / "data/coco/annotations/instances_val2017.json"
    results = evaluate(
        "coco/owl/vit_base", tmp_path, *files, "DATASETS.TEST_FILES.INSTANCES", labels
    )
    # transformers' own processor, model and post-processing, scored by pycocotools
    assert results["bbox"]["AP"] == pytest.approx(51.46, abs=0.1)


def test_the_fast_owl_adds_no_burst_of_people(test_data):
    photo, name = test_data / "data/things/coco/val2017/000000057597.jpg", "coco/owl/vit_base"
    pipeline = transformers.pipeline(
        "zero-shot-object-detection", "google/owlvit-base-patch32", device="cpu"
    )
    before = len(pipeline(str(photo), ["a photo of a person"], threshold=0.1))
    attach(pipeline.model, load_config(f"{name}_fast"))
    assert 3 <= len(pipeline(str(photo), ["a photo of a person"], threshold=0.1)) <= before + 3
    fast = Predictor(f"{name}_fast", ["MODEL.CLASSES", ["person"]])
    assert 3 <= len(fast(photo, 0.1)["instances"]) <= before + 3


@torch.no_grad()
def test_a_stopped_token_is_no_detection(folder):
    model = transformers.OwlViTForObjectDetection.from_pretrained(folder / "owl")
    inputs = {"pixel_values": torch.randn(1, 3, 64, 64), "input_ids": torch.tensor([[53, 30, 54]])}
    reduce(model, "focus", lambda: model(**inputs), l_b=2, l_m=2, r=0.5)
    assert (model(**inputs).logits.sigmoid() > 1e-9).sum() == 16  # of 64
    assert (token_adapter.remove(model)(**inputs).logits.sigmoid() > 1e-9).sum() == 64


def shown_instances(model, photo, threshold):
    (result,) = InferenceLoop(1).results(model, [model.prepare(photo)], predictions(threshold))
    return Prediction(result, photo, "", model.classes.categories)["instances"]
