"""From a training run to a model that runs elsewhere: folders, Predictor and ONNX."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image
from pycocotools.coco import COCO
from torchvision.io import decode_image

from tests.support.helpers import ROOT, close, command
from token_adapter import InputError
from token_adapter.cli import train_net
from token_adapter.d2 import Predictor, add_token_adapter_config, load_config, save_model_folder

DOCS = (ROOT / "docs/deploying.md").read_text()
CLASSES = {17: "crimson", 4: "blue | 青"}
COLOURS = {17: (220, 30, 30), 4: (30, 30, 220)}
BOXES = {17: [8, 12, 40, 60], 4: [52, 36, 88, 84]}
ADAPTER = "MODEL.TOKEN_ADAPTER"
# Two learnt queries fit one picture in seconds.
FINE_TUNING = """
_BASE_: {base}
MODEL:
  WEIGHTS: ""
  BACKBONE: {{FREEZE_AT: 5}}
  SEM_SEG_HEAD: {{NUM_CLASSES: 2}}
  MaskDINO:
    {{NUM_OBJECT_QUERIES: 2, DEC_LAYERS: 1, DN: "no", TWO_STAGE: false, LEARN_TGT: true,
     INITIALIZE_BOX_TYPE: "no", TEST: {{PANOPTIC_ON: false, SEMANTIC_ON: false}}}}
DATASETS: {{TEST: [], TRAIN_FILES: {{IMAGES: {data}, INSTANCES: {data}/labels.json}}}}
DATALOADER: {{CACHE_FEATURES: true}}
INPUT:
  {{DATASET_MAPPER_NAME: coco_instance_lsj, MIN_SCALE: 1, MAX_SCALE: 1, RANDOM_FLIP: none,
   MAX_SIZE_TEST: 96}}
SOLVER: {{IMS_PER_BATCH: 1, BASE_LR: 0.002, MAX_ITER: 100, STEPS: [90]}}
"""


def two_blocks():
    picture = Image.new("RGB", (96, 96), (120, 130, 110))
    for key, box in BOXES.items():
        picture.paste(COLOURS[key], box)
    return picture


def fine_tune(config, folder):
    (data := folder / "data").mkdir()
    two_blocks().save(data / "1.png")
    labels = {
        "images": [{"id": 1, "file_name": "1.png", "height": 96, "width": 96}],
        "categories": [{"id": key, "name": name} for key, name in CLASSES.items()],
        "annotations": [
            {"id": key, "image_id": 1, "category_id": key, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            | {"segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]]}
            for key, (x0, y0, x1, y1) in BOXES.items()
        ],
    }
    (data / "labels.json").write_text(json.dumps(labels))
    (folder / "own.yaml").write_text(FINE_TUNING.format(base=config, data=data))
    train_net.main(["--config-file", str(folder / "own.yaml"), "OUTPUT_DIR", str(folder / "run")])


def test_a_fine_tuned_model_travels(tiny_config, tmp_path, monkeypatch, capfd):
    fine_tune(tiny_config, tmp_path)
    (tmp_path / "run/model").rename(tmp_path / "shipped")
    for name in ("data", "run"):
        shutil.rmtree(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    predict = Predictor("shipped")
    command(
        "export",
        "--config",
        "shipped",
        "--scope",
        "ready",
        "--threshold",
        0.3,
        "--output",
        "model.onnx",
    )
    recipe = re.search(r"```python\n(import json\nimport numpy.*?)```", DOCS, re.DOTALL)[1]

    for size in ((96, 96), (301, 240), (60, 80)):
        two_blocks().resize(size).save("photo.jpg", quality=98)
        found = predict("photo.jpg", threshold=0.3)["instances"]
        assert len(found) == 2
        for key, name in CLASSES.items():
            best = found[found.pred_ids.index(key)]
            (mask,), (x, y) = best.pred_masks, np.add(BOXES[key][:2], BOXES[key][2:]) * size // 192
            assert best.pred_names == [name]
            assert mask[y, x] and mask.float().mean() < 0.4

        command(
            "predict", "photo.jpg", "--config", "shipped", "--threshold", 0.3, "--output", "out"
        )
        written = COCO("out/instances.json")
        ranked = sorted(written.anns.values(), key=lambda entry: -entry["score"])
        assert [entry["category_id"] for entry in ranked] == found.pred_ids
        assert {key: entry["name"] for key, entry in written.cats.items()} == CLASSES
        assert Image.open("out/overlays/photo.jpg").size == size

        capfd.readouterr()
        exec(recipe, onnx := {})
        assert capfd.readouterr() == ("", "")
        assert (onnx["ids"], onnx["names"]) == (found.pred_ids, found.pred_names)
        close(torch.tensor(onnx["scores"]), found.scores, 0.01)
        assert np.abs(onnx["boxes"] - found.pred_boxes.tensor.numpy()).max() < 0.01 * max(size)
        assert (onnx["masks"] == found.pred_masks.numpy()).mean() > 0.998


def test_owl_travels_and_exports(tmp_path, scenes):
    onnxruntime = pytest.importorskip("onnxruntime")
    from tests.support.hub_models import write_owl

    options = ["MODEL.CLASSES", "[cat, dog]", f"{ADAPTER}.L_M", "2", f"{ADAPTER}.METHOD", "lines"]
    config, photo = write_owl(tmp_path), Image.open(scenes / "images/000000.png")
    expected = Predictor(config, options)(photo, 0.8)["instances"]
    command("save-model", "--config", config, "--output", tmp_path / "shipped", *options)
    shutil.rmtree(tmp_path / "owl")
    close(Predictor(tmp_path / "shipped")(photo, 0.8)["instances"].scores, expected.scores)

    expected = Predictor(tmp_path / "shipped", [f"{ADAPTER}.L_M", 0])(photo, 0.8)["instances"][:5]
    arguments = ["--scope", "ready", "--output", tmp_path / "m.onnx", f"{ADAPTER}.L_M", 0]
    command("export", "--config", tmp_path / "shipped", *arguments)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    scores, classes, boxes = (x[:5] for x in session.run(None, {"image": np.asarray(photo)}))
    close(torch.tensor(scores), expected.scores, 0.005)
    assert classes[0] == expected.pred_classes[0]
    assert np.abs(boxes[0] - expected.pred_boxes.tensor[0].numpy()).max() < 1


@pytest.fixture(scope="module")
def predict(tiny_config):
    return Predictor(tiny_config, [f"{ADAPTER}.L_M", 2])


def test_predictor_takes_paths_images_and_arrays(predict, scenes):
    path = scenes / "images/000000.png"
    (raw,) = predict.model([predict.model.prepare(np.array(Image.open(path)))])
    scores = raw["instances"].scores.sort(descending=True).values
    for photo in (path, str(path), Image.open(path), np.array(Image.open(path).convert("RGBA"))):
        result = predict(photo, float(scores[2:4].mean()))
        close(result["instances"].scores, scores[:3])
        close(result["labels"], raw["sem_seg"].argmax(dim=0))
    found = result["instances"]
    assert found[found.scores < scores[0] - 1e-6].pred_names == [
        predict.class_names[index] for index in found.pred_classes[1:]
    ]
    assert predict(path, 1)["instances"].pred_masks.shape == (0, *found.image_size)
    for bad in (np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), None):
        with pytest.raises(InputError, match="uint8 array"):
            predict(bad)


def test_predictor_takes_lists_tensors_and_bytes(predict, scenes):
    path = scenes / "images/000000.png"
    tensor, expected = decode_image(path), predict(path, 0)["instances"].scores
    results = [*predict([path.read_bytes(), tensor, tensor / 255], 0), *predict(tensor[None], 0)]
    assert len(results) == 4
    for result in results:
        close(result["instances"].scores, expected)


def test_a_result_draws_itself_and_becomes_coco_json(predict, scenes, tmp_path):
    result = predict(scenes / "images/000000.png", 0)
    assert (np.array(result.draw()) != result.photo).any()
    (tmp_path / "found.json").write_text(json.dumps(result.to_coco()))
    coco, found = COCO(tmp_path / "found.json"), result["instances"]
    assert [one["category_id"] for one in coco.anns.values()] == found.pred_ids
    masks = np.stack([coco.annToMask(one) for one in coco.anns.values()])
    assert masks.any() and (masks == found.pred_masks.numpy()).all()
    assert len(result.to_coco("labels")["annotations"]) == len(result["labels"].unique())


def test_a_folder_is_checked_and_replaces_only_its_like(predict, tmp_path):
    folder = tmp_path / "model"
    for _ in range(2):
        save_model_folder(predict.model, predict.cfg, folder)
    assert load_config(folder).MODEL.TOKEN_ADAPTER == predict.cfg.MODEL.TOKEN_ADAPTER
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt is not as this program wrote it"):
        save_model_folder(predict.model, predict.cfg, folder)
    (folder / "weights.pth").unlink()
    with pytest.raises(InputError, match=r"lacks its weights\.pth"):
        load_config(folder)
    for text, message in (('{"format": 2}', "has format 2"), ("[", "damaged")):
        (folder / "model.json").write_text(text)
        with pytest.raises(InputError, match=message):
            load_config(folder)


def test_two_keys_put_our_model_under_default_predictor(predict, scenes, tmp_path):
    save_model_folder(predict.model, predict.cfg, tmp_path / "model")
    text = (tmp_path / "model/config.yaml").read_text()
    theirs = text.replace("TokenAdapterMaskDINO", "MaskDINO")
    (tmp_path / "theirs.yaml").write_text(theirs.replace("TokenAdapterSwin", "D2SwinTransformer"))
    cfg = get_cfg()
    add_token_adapter_config(cfg)
    cfg.merge_from_file(tmp_path / "theirs.yaml")
    cfg.merge_from_list(re.search(r"yours.yaml \\\n(.*)", DOCS)[1].split())
    cfg.MODEL.update(DEVICE="cpu", WEIGHTS=str(tmp_path / "model/weights.pth"))
    cfg.INPUT.SCALE_TEST = 0.75
    photo = np.array(Image.open(scenes / "images/000000.png"))
    found = DefaultPredictor(cfg)(photo[..., ::-1])["instances"]
    (expected,) = predict.model([predict.model.scaled(predict.model.prepare(photo), 0.75)])
    close(found.scores, expected["instances"].scores)
    assert found.image_size == photo.shape[:2]

    cfg.MODEL.WEIGHTS = "token-adapter://sample/head.safetensors"
    with pytest.raises(InputError, match="save-model"):
        DefaultPredictor(cfg)


def test_padding_to_a_multiple_and_casting_the_whole_model(tiny_config):
    model = Predictor(tiny_config, ["TEST.PAD_MULTIPLE", 48]).model
    item = {"image": torch.zeros(3, 90, 100)}
    assert model.preprocess([item]).tensor.shape[2:] == (96, 192)
    with pytest.raises(InputError, match=r"set MODEL\.PRECISION"):
        model.to(torch.bfloat16)([item])
