"""SAM 2, a checkpoint's own preprocessing, the zoom, and masks for the caller's boxes."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from detectron2.structures import BoxMode
from PIL import Image
from pycocotools import mask as rle

import token_adapter
from tests.support.helpers import close, evaluate
from tests.support.hub_models import write_sam, write_sam2
from token_adapter import InputError, cli
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.data.coco_labels import read_instance_labels
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.predict.labelled_boxes import BoxFile
from token_adapter.d2.study.examples import config_variants
from token_adapter.io.writing import Outputs
from token_adapter.sample.scenes import draw_scene
from token_adapter.study.agreement import judge_of
from token_adapter.study.candidates import AXES, SearchSpace
from token_adapter.study.inputs import Feeder

BOXES = [[5, 8, 60, 40], [30, 2, 100, 70], [0, 0, 9, 9], [70, 50, 90, 72]]
RECORD = {
    "annotations": [{"bbox": b, "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0} for b in BOXES]
}
ZOOM = ["INPUT.ZOOM", True, "INPUT.SCALE_TEST", 0.75]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sam2(write_sam(tmp_path_factory.mktemp("hub")).parent).parent


@pytest.fixture(scope="module")
def photo():
    return np.ascontiguousarray(draw_scene(np.random.RandomState(0)).image[:75, :110])


def run(*words):
    cli.main(list(map(str, words)))


def processor_of(name, side, **own):
    square = {"height": side, "width": side}
    if name == "sam2":
        return transformers.Sam2Processor(transformers.Sam2ImageProcessor(size=square, **own))
    sizes = {"size": {"longest_edge": side}, "pad_size": square}
    return transformers.SamProcessor(transformers.SamImageProcessor(**sizes, **own))


@pytest.mark.parametrize(
    "own",
    [
        {},
        {"do_normalize": False},
        {"do_rescale": False, "image_mean": [90, 100, 110], "image_std": [40] * 3, "resample": 3},
    ],
)
@pytest.mark.parametrize("name, side", [("sam", 64), ("sam2", 128)])
@torch.no_grad()
def test_a_folder_equals_transformers_with_its_own_processor(
    folder, photo, tmp_path, name, side, own
):
    saved, processor = (
        shutil.copytree(folder / name, tmp_path / "m"),
        processor_of(name, side, **own),
    )
    processor.save_pretrained(saved)
    config = "coco/sam/vit_base" if name == "sam" else "coco/sam2/hiera_tiny"
    ours = Predictor(config, ["MODEL.WEIGHTS", str(saved)])(photo, boxes=BOXES)["instances"]

    given = processor(images=photo, input_boxes=[BOXES], return_tensors="pt")
    raw = transformers.AutoModel.from_pretrained(saved)(**given, multimask_output=False)
    sizes = [given[key] for key in ("original_sizes", "reshaped_input_sizes") if key in given]
    masks = processor.post_process_masks(raw.pred_masks, *sizes)[0][:, 0]
    assert 0.02 < masks.float().mean() < 0.98
    assert (ours.pred_masks != masks).sum() <= 3
    close(ours.scores, raw.iou_scores.flatten())
    assert ours.pred_boxes.tensor.tolist() == BOXES and ours.pred_names == ["object"] * 4


def test_a_step_that_we_lack_is_refused(folder, tmp_path):
    saved = shutil.copytree(folder / "sam2", tmp_path / "m")
    processor_of("sam2", 128, do_center_crop=True, crop_size=64).save_pretrained(saved)
    with pytest.raises(InputError, match="do_center_crop"):
        Predictor(folder / "sam2.yaml", ["MODEL.WEIGHTS", str(saved)])


@pytest.mark.parametrize("name", ["sam", "sam2"])
@pytest.mark.parametrize("more", [[], ["MODEL.PRECISION", "int8", "MODEL.TOKEN_ADAPTER.L_M", 2]])
def test_a_zoomed_box_and_its_mask_lie_where_the_photo_has_them(folder, name, more):
    """The head is replaced by one that segments bright pixels of the network's own input."""
    model = load_model(load_config(folder / f"{name}.yaml", [*ZOOM, *more]))
    photo, seen = np.zeros((75, 110, 3), np.uint8), {}
    photo[50:72, 70:90] = 255
    model.backbone.register_forward_pre_hook(lambda _, given: seen.update(image=given[0][0, 0]))

    def segment(_, given, output):
        seen["box"] = given[1][3] * len(seen["image"])
        return (seen["image"] - 0.065).expand(4, -1, -1), output[1]

    model.sem_seg_head.register_forward_hook(segment)
    found = model([model.prepare.of_record(photo, RECORD)])[0]["instances"]
    assert seen["image"].shape == ((48, 48) if name == "sam" else (96, 96))
    rows, columns = (seen["image"] > 0.065).nonzero().t()
    around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert (around - seen["box"]).abs().max() < 0.75
    assert (found.pred_masks[3].numpy() != (photo[..., 0] > 0)).sum() <= 4  # its corners
    assert found.pred_boxes.tensor.tolist() == BOXES
    assert not token_adapter.remove(model).zooms


def test_a_model_without_prompts_refuses_the_zoom(folder):
    with pytest.raises(InputError, match="ZOOM follows the boxes") as caught:
        Predictor(folder / "owl.yaml", ["INPUT.ZOOM", True, "MODEL.CLASSES", ["cat"]])
    assert "\n" not in str(caught.value)


def test_further_boxes_reuse_the_embedding_only_while_it_holds(folder, photo):
    predict, passes = Predictor(folder / "sam2.yaml"), []
    predict.model.backbone.register_forward_hook(lambda *_: passes.append(1))
    whole = predict(photo, boxes=BOXES)["instances"]
    again = predict(photo.copy(), boxes=np.array(BOXES[2:]))["instances"]
    assert len(passes) == 1 and torch.equal(again.pred_masks, whole.pred_masks[2:])
    predict(255 - photo, boxes=BOXES)
    token_adapter.apply(predict.model, "lines", l_m=2)
    predict(255 - photo, boxes=BOXES)
    with torch.no_grad():
        predict.model.backbone.no_memory += 1
    predict(255 - photo, boxes=BOXES)
    assert len(passes) == 4


def test_no_box_one_box_and_500(folder, photo):
    predict = Predictor(folder / "sam.yaml", ZOOM)
    many = [[n % 100, n % 61, n % 100 + 9, n % 61 + 12] for n in range(500)]
    results = predict([photo] * 3, boxes=[[], [[-5, 3, 200, 40]], many])
    assert [one["instances"].pred_masks.shape for one in results] == [
        (n, 75, 110) for n in (0, 1, 500)
    ]
    assert results[1]["instances"].pred_boxes.tensor.tolist() == [[0, 3, 110, 40]]
    assert results[1].to_coco()["categories"][0]["name"] == "object" and results[1].draw()
    for boxes, message in {
        ((1, 1, 9, 9), (110, 3, 120, 9)): r"box 1 of the photo, \[110, 3, 120, 9\].* outside",
        ((5, 5, 5, 9),): "box 0 .* has no area",
        ((0.1, 0.1, 0.6, 0.9),): "must be in pixels",
        ((0, 0, float("nan"), 9),): "finite",
        (1, 1, 9, 9): r"like \[\[x0",
    }.items():
        with pytest.raises(InputError, match=message):
            predict(photo, boxes=boxes)


@pytest.fixture
def labelled(tmp_path, photo):
    for name in ("a/1.png", "b/1.png", "empty.png"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(255 - photo if name[0] == "b" else photo).save(tmp_path / "photos" / name)
    names = {"x7": "b\\1.png", 2: "a/1.png", 3: "/elsewhere/photos/empty.png"}
    labels = {
        "info": {"by": "a tool"},
        "categories": [{"id": "4", "name": "cat", "colour": "red"}],
        "images": [{"id": key, "file_name": name} for key, name in names.items()],
        "annotations": [
            {"id": 90, "image_id": "x7", "bbox": [5, 8, 55, 32], "attributes": {"hidden": True}},
            {"id": "007", "image_id": 2, "bbox": [30, 2, 70, 68], "segmentation": [], "score": 1},
            {"id": 5, "image_id": 2, "bbox": [1, 1, 9, 9], "iscrowd": 1},
        ],
    }
    for one in labels["annotations"]:
        one["category_id"] = "4"
    return labels


def mask_boxes(folder, place, labels):
    (place / "labels.json").write_text(json.dumps(labels))
    files = "--boxes", place / "labels.json", "--output", place / "out"
    run("predict", place / "photos", "--config", folder / "sam2.yaml", *files, *ZOOM)


def test_labelled_boxes_get_masks_and_keep_the_rest(folder, photo, tmp_path, labelled):
    mask_boxes(folder, tmp_path, labelled)
    written = json.loads((tmp_path / "out/instances.json").read_text())
    assert (written["info"], written["categories"]) == (labelled["info"], labelled["categories"])
    assert written["images"] == [one | {"height": 75, "width": 110} for one in labelled["images"]]
    assert written["annotations"][2] == labelled["annotations"][2]
    predict = Predictor(folder / "sam2.yaml", ZOOM)
    for at, pixels in enumerate((255 - photo, photo)):
        before, after = labelled["annotations"][at], written["annotations"][at]
        assert all(after[key] == before[key] for key in before.keys() - {"segmentation"})
        (left, top, right, bottom), expected = BOXES[at], np.zeros((75, 110), bool)
        mask = predict(pixels, boxes=[BOXES[at]])["instances"].pred_masks[0]
        expected[top:bottom, left:right] = mask[top:bottom, left:right]
        assert (rle.decode(after["segmentation"]) == expected).all()
        assert after["area"] == expected.sum() > 0
    assert len(read_instance_labels(tmp_path / "out/instances.json")["annotations"]) == 3
    assert len([*(tmp_path / "out/overlays").iterdir()]) == 3


def test_bad_boxes_are_named_and_the_others_are_done(folder, tmp_path, labelled, capsys, caplog):
    bad = [{"id": 11, "bbox": [200, 5, 9, 9]}, {"id": 12, "bbox": [5, 5, 0, 9]}, {"id": 13}]
    bad += [{"id": 14, "image_id": 8, "bbox": [1, 1, 9, 9]}]
    labelled["annotations"] += [{"image_id": 2, "category_id": 4} | one for one in bad]
    labelled["images"].append({"id": 8, "file_name": "c/1.png"})
    with pytest.raises(SystemExit, match="4 of 6 annotations got no mask"):
        mask_boxes(folder, tmp_path, labelled)
    told = capsys.readouterr().err
    assert "13 of" in caplog.text
    for words in (
        "11 of a/1.png has a box at [200, 5, 9, 9], outside",
        "12 of a/1.png has no area",
        "c/1.png: none of the photos",
    ):
        assert words in told
    written = json.loads((tmp_path / "out/instances.json").read_text())["annotations"]
    assert written[2:] == labelled["annotations"][2:] and written[1]["area"]


@pytest.mark.parametrize("kept", [1, 0])
def test_masks_of_other_labels_move_aside(folder, tmp_path, labelled, kept):
    mask_boxes(folder, tmp_path, labelled)
    first = (tmp_path / "out/instances.json").read_bytes()
    mask_boxes(folder, tmp_path, labelled | {"annotations": labelled["annotations"][:kept]})
    assert (tmp_path / "out/earlier/1/instances.json").read_bytes() == first
    assert len(json.loads((tmp_path / "out/instances.json").read_text())["annotations"]) == kept


@pytest.mark.parametrize(
    "keys",
    [
        {"bbox": [5, 8, 60, 40], "bbox_mode": 0},
        {"bbox": [16.5, -3.5, 32, 55], "attributes": {"rotation": 90}},
    ],
)
def test_a_box_in_another_form_is_read_as_an_evaluation_reads_it(tmp_path, labelled, keys):
    labelled["annotations"][0].update(keys)
    (tmp_path / "labels.json").write_text(json.dumps(labelled))
    labels = BoxFile(tmp_path / "labels.json", [*(tmp_path / "photos").rglob("*.png")])
    assert [box.corners for box in labels.boxes[tmp_path / "photos/b/1.png"]] == [BOXES[0]]


@pytest.mark.parametrize(
    "name", ["train/empty.png", "/data/train/empty.png", "C:\\train\\empty.png"]
)
def test_a_namesake_in_another_folder_is_not_the_photo(tmp_path, labelled, name, capsys):
    labelled["images"][2]["file_name"], labelled["annotations"][0]["image_id"] = name, 3
    (tmp_path / "labels.json").write_text(json.dumps(labelled))
    labels = BoxFile(tmp_path / "labels.json", [*(tmp_path / "photos").rglob("*.png")])
    assert tmp_path / "photos/empty.png" not in labels.boxes
    assert "train/empty.png: none of the photos has that path" in capsys.readouterr().err


def test_an_interrupted_run_goes_on(folder, tmp_path, labelled, capsys):
    stopped = mock.patch.object(Outputs, "write_json", side_effect=KeyboardInterrupt)
    with stopped, pytest.raises((KeyboardInterrupt, SystemExit)):
        mask_boxes(folder, tmp_path, labelled)
    labelled["annotations"][0]["bbox"][2] += 9
    mask_boxes(folder, tmp_path, labelled)
    assert "2 pictures were done already" in capsys.readouterr().out


def test_labels_of_a_photo_on_its_side_are_refused(tmp_path, labelled, capsys):
    labelled["images"][1] |= {"height": 110, "width": 75}
    (tmp_path / "labels.json").write_text(json.dumps(labelled))
    found = BoxFile(tmp_path / "labels.json", [*(tmp_path / "photos").rglob("*.png")])
    assert sum(map(len, found.boxes.values())) == 1
    assert "is 110 x 75 when upright" in capsys.readouterr().err


def test_a_search_tries_the_zoom_where_there_are_prompts(folder):
    for name, axes, expected in (
        ("sam2", AXES, {True, False}),
        ("sam2", ["size"], {False}),
        ("owl", AXES, {False}),
    ):
        variants = config_variants(load_config(folder / f"{name}.yaml", ["MODEL.CLASSES", ["cat"]]))
        settings = SearchSpace(variants, 3, axes, []).smaller_inputs(variants.base)
        assert {one.zoom for one in settings} == expected


def test_the_commands_take_sam2_zoomed(folder, scenes, tmp_path):
    config, photo = folder / "sam2.yaml", scenes / "images/000000.png"
    keys = ["MODEL.CLASSES", ["cat"], "OUTPUT_DIR", tmp_path, *ZOOM]
    results = evaluate(config, tmp_path, "DATASETS.TEST", ["tiny_scenes"], *ZOOM)
    assert 0 < results["prompted"]["mIoU"] < 100
    for words in (
        ["predict", photo, "--output", tmp_path / "out"],
        ["visualize", photo, "--ratio", 0.3, "--output", tmp_path / "tokens.png"],
        ["benchmark", "--repeats", 1, "--scope", "model", "MODEL.TOKEN_ADAPTER.L_M", 2],
        ["export", "--output", tmp_path / "m.onnx", "INPUT.SCALE_TEST", 1],
        ["save-model", "--output", tmp_path / "model"],
    ):
        run(words[0], "--config", config, *keys, *words[1:])
    assert Predictor(tmp_path / "model").model.zooms and (tmp_path / "tokens.png").exists()
    settings = "--setting", "SCALE=0.75,ZOOM=true,false", "--no-gflops", "--output", tmp_path / "c"
    run("compare", "--config", config, *settings, "DATASETS.TEST", ["tiny_scenes"])
    _, zoomed, plain = json.loads((tmp_path / "c/compare.json").read_text())["results"]
    assert zoomed["zoom"] and zoomed["prompted"] == results["prompted"] != plain["prompted"]


def test_accelerate_judges_sam2_by_its_masks(folder, photo):
    model = transformers.Sam2Model.from_pretrained(folder / "sam2")
    feeder = Feeder(model, processor=processor_of("sam2", 128))
    with torch.no_grad():
        output = feeder.call(model, given := feeder.input_of(photo))
    assert output.pred_masks.shape[:2] == (1, 16)
    assert judge_of(model, given, output).metric.name == "IoU of the masks"
