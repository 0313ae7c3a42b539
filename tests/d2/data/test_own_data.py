"""Users' datasets and photos, as they really come."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from detectron2.data import transforms
from detectron2.structures import Boxes, Instances
from PIL import Image

from tests.support.helpers import evaluate, score_outputs
from token_adapter import InputError
from token_adapter.cli import train_net
from token_adapter.d2 import load_config, load_model
from token_adapter.d2.data.coco_labels import read_instance_labels
from token_adapter.d2.data.datasets import read_record_photo
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.modeling.inputs import InputMaker
from token_adapter.io import photos
from token_adapter.io.photos import read_label_image, read_photo
from token_adapter.io.writing import Outputs
from token_adapter.sample import dataset

INSTANCES_ALONE = [
    "MODEL.MaskDINO.TEST.PANOPTIC_ON",
    False,
    "MODEL.MaskDINO.TEST.SEMANTIC_ON",
    False,
]
PIXELS = np.random.RandomState(0).randint(256, size=(6, 9, 3), dtype=np.uint8)


def write_dataset(folder, ids):
    """Three images: a polygon, run lengths and nothing. No info, boxes, areas or crowd flags."""
    folder.mkdir()
    images = [
        {"id": 10 * i, "file_name": f"été {i}.JPG", "height": 30, "width": 40} for i in range(3)
    ]
    for image in images:
        Image.new("RGB", (40, 30), "teal").save(folder / image["file_name"], "JPEG")
    polygons = [[1, 1, 2, 2], [10, 0, 20, 0, 20, 30, 10, 30]]  # the first is a stray click
    shapes = [polygons, {"size": [30, 40], "counts": [300, 300, 600]}]
    annotations = [
        {
            "id": i,
            "image_id": 10 * i,
            "category_id": ids[-i],
            "segmentation": shape,
        }
        for i, shape in enumerate(shapes)
    ]
    categories = [{"id": key, "name": f"crème {key}"} for key in reversed(ids)]
    contents = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "mes données.json").write_text(json.dumps(contents, ensure_ascii=False), "utf-8-sig")
    paths = {"IMAGES": folder, "INSTANCES": folder / "mes données.json"}
    return [
        x
        for s in ("TRAIN", "TEST")
        for k, v in paths.items()
        for x in (f"DATASETS.{s}_FILES.{k}", v)
    ]


@pytest.mark.parametrize("ids", [[44], [11, 44, 75]])
def test_an_instance_dataset_scores_100_and_keeps_its_ids(tiny_config, tmp_path, ids):
    options = [*write_dataset(tmp_path / "my data", ids), *INSTANCES_ALONE]
    cfg = load_config(tiny_config, [*options, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", len(ids)])
    evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0], Outputs(tmp_path))
    mask = torch.zeros(1, 30, 40, dtype=torch.bool)
    mask[:, :, 10:20] = True
    fields = {
        "pred_masks": mask,
        "pred_boxes": Boxes(torch.tensor([[10, 0, 20, 30]])),
        "scores": torch.ones(1),
    }
    found = [
        Instances((30, 40), pred_classes=torch.tensor([c]), **fields) for c in (0, len(ids) - 1)
    ]
    scores = score_outputs(evaluation, [{"instances": one} for one in (*found, found[0][:0])])
    assert [scores["segm"]["APs"], scores["bbox"]["AP"]] == pytest.approx([100, 100])
    written = json.loads(next(tmp_path.rglob("coco_instances_results.json")).read_text())
    assert [entry["category_id"] for entry in written] == [ids[0], ids[-1]]


@pytest.mark.parametrize(
    "part, change, message",
    [
        (
            "annotations",
            lambda entry: entry.update(segmentation=[], bbox=[1, 1, 5, 5]),
            "été 0.JPG has no segmentation",
        ),
        ("annotations", lambda entry: entry.pop("image_id"), "annotations has no 'image_id'"),
        ("annotations", lambda entry: entry.update(bbox=[np.nan, 0, 9, 9]), "'bbox': got nan"),
        ("annotations", lambda entry: entry.update(bbox=[None, 0, 9, 9]), "numbers as 'bbox'"),
        ("annotations", lambda entry: entry.update(area="n/a"), "annotation 0 .* 'area'.*'n/a'"),
        ("images", lambda entry: entry.pop("width"), "height or width of été 0.JPG"),
        ("images", lambda entry: entry.update(id=10), "the same id to several images"),
        ("categories", lambda entry: entry.pop("name"), "categories has no 'name'"),
    ],
)
def test_faulty_labels_are_named_before_inference(tiny_config, tmp_path, part, change, message):
    options = [*write_dataset(tmp_path / "my data", [44]), *INSTANCES_ALONE]
    (path,) = tmp_path.glob("*/*.json")
    contents = json.loads(path.read_bytes())
    change(contents[part][0])
    path.write_text(json.dumps(contents))
    with pytest.raises(InputError, match=message):
        cfg = load_config(tiny_config, [*options, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 1])
        Evaluation(cfg, cfg.DATASETS.TEST[0])


def test_numbers_saved_as_text_are_numbers(tmp_path):
    write_dataset(tmp_path / "my data", [44])
    (path,) = tmp_path.glob("*/*.json")
    contents = json.loads(path.read_bytes())
    contents["images"][0]["height"] = "30"
    polygon = ["10", "0", "20", "0", "20", "30", "10", "30"]
    contents["annotations"][0].update(
        iscrowd="0", bbox=["10", "0", "9.5", "30"], segmentation=[polygon]
    )
    path.write_text(json.dumps(contents))
    read = read_instance_labels(path)["annotations"][0]
    assert (read["iscrowd"], read["bbox"], read["area"]) == (0, [10, 0, 9.5, 30], 300)


def test_other_classes_stop_evaluation_but_can_be_trained(tiny_config, tmp_path, capsys):
    options = [*write_dataset(tmp_path / "my data", [11, 44, 75]), *INSTANCES_ALONE]
    with pytest.raises(SystemExit, match=r"has 10 classes .* has 3"):
        evaluate(tiny_config, tmp_path, *options)
    options += ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 3]
    with pytest.raises(SystemExit, match=r"is \[10, 32\] where the config needs \[3, 32\]"):
        evaluate(tiny_config, tmp_path, *options)
    arguments = [
        "--config-file",
        tiny_config,
        "OUTPUT_DIR",
        tmp_path,
        "SOLVER.MAX_ITER",
        2,
        *options,
    ]
    train_net.main(list(map(str, arguments)))
    assert "re-initialised" in capsys.readouterr().err
    assert "AP-crème 75" in json.loads((tmp_path / "results.json").read_text())["segm"]


def test_a_panoptic_dataset_with_other_ids_scores_the_same(trained_config, scenes, tmp_path):
    shutil.copytree(scenes, folder := tmp_path / "scènes")
    contents = json.loads((folder / "panoptic.json").read_text())
    for category in contents["categories"]:  # stuff now comes first
        category["id"] += 100 * category["isthing"]
    for segment in (s for entry in contents["annotations"] for s in entry["segments_info"]):
        segment["category_id"] += 100 * (segment["category_id"] <= 6)
        del segment["area"], segment["iscrowd"]
    for image in contents["images"]:
        image["file_name"] = f"images\\{image['file_name']}"
    del contents["info"]
    (folder / "panoptic.json").write_text(json.dumps(contents), "utf-8-sig")
    options = [
        "DATASETS.TEST_FILES.IMAGES",
        folder,
        "DATASETS.TEST_FILES.PANOPTIC",
        folder / "panoptic.json",
    ]
    options += ["DATASETS.TRAIN", "[coco_2017_train_panoptic]"]
    own, plain = (
        evaluate(trained_config, tmp_path / "a", *options),
        evaluate(trained_config, tmp_path / "b"),
    )
    assert (own["panoptic_seg"], own["sem_seg"]) == (plain["panoptic_seg"], plain["sem_seg"])


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "CMYK", "I;16", "I;16B"])
def test_every_kind_of_file_reads_as_the_plain_picture(tmp_path, mode):
    if mode.startswith("I"):
        plain = Image.fromarray(PIXELS).convert("L")
        values = np.asarray(plain).astype(">u2" if mode.endswith("B") else "<u2")
        stored = Image.frombytes(mode, plain.size, (values * 257).astype(values.dtype).tobytes())
    else:
        plain = stored = Image.fromarray(PIXELS).convert(mode)
    stored.save(tmp_path / "photo.TIFF")
    assert (read_photo(tmp_path / "photo.TIFF") == np.asarray(plain.convert("RGB"))).all()


@pytest.mark.parametrize(
    "name, pixels, values",
    [
        ("a.tif", np.float32([[0, 1]]), "0 to 1"),
        ("a.png", np.uint16([[3, 4095]]), "3 to 4095"),
        ("a.tif", np.int32([[-5, 70000]]), "-5 to 70000"),
        ("a.png", np.uint16([[[0, 1023, 5]]]), "0 to 1023"),
    ],
)
def test_a_photo_of_unclear_range_is_named(tmp_path, name, pixels, values):
    cv2.imwrite(str(tmp_path / name), pixels)
    with pytest.raises(InputError, match=f"{name}: .* from {values}"):
        read_photo(tmp_path / name)


def test_label_images_share_the_photos_limit_and_are_no_jpegs(tmp_path, monkeypatch):
    for name in ("a.png", "a.jpg"):
        Image.fromarray(PIXELS).save(tmp_path / name)
    with pytest.raises(InputError, match="JPEG"):
        read_label_image(tmp_path / "a.jpg")
    monkeypatch.setattr(photos, "MAX_PIXELS", 50)
    with pytest.raises(InputError, match="9 x 6 is over 50 pixels"):
        read_label_image(tmp_path / "a.png")


def test_exif_rotation_applies_before_the_annotations(tmp_path):
    exif, path = Image.Exif(), tmp_path / "turned.png"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
    assert (read_record_photo({"file_name": path, "height": 6, "width": 9}) == PIXELS).all()
    assert photos.photo_size(path) == (6, 9)
    with pytest.raises(InputError, match="9 x 6 when upright, but its annotations say 6 x 9"):
        read_record_photo({"file_name": path, "height": 9, "width": 6})


def test_a_cut_or_oversized_photo_is_named(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).resize((300, 200)).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(InputError, match=r"cut\.jpg.*truncated"):
        read_photo(path)
    monkeypatch.setattr(photos, "MAX_PIXELS", 50_000)  # refused from the header, before decoding
    with pytest.raises(InputError, match="300 x 200 is over 50,000 pixels"):
        read_photo(path)


@pytest.mark.parametrize("size", [(427, 640), (640, 333), (500, 500), (150, 7350)])
def test_resizing_equals_detectron2s(size):
    photo = np.random.RandomState(0).randint(256, size=(*size, 3), dtype=np.uint8)
    expected = transforms.ResizeShortestEdge(800, 1333).get_transform(photo).apply_image(photo)
    image = InputMaker(load_config("coco/instance/swin_large"))(photo)["image"]
    assert np.array_equal(image.permute(1, 2, 0).numpy(), expected)


@pytest.mark.parametrize(
    "method, precision", [("paper", "fp16"), ("lines", "fp32"), ("adaptive", "bf16")]
)
@pytest.mark.parametrize("size", [(32, 32), (1, 1), (3, 147)])
def test_blank_images_of_odd_sizes_give_finite_outputs(tiny_config, size, method, precision):
    adapter = {"METHOD": method, "L_M": 4, "ENCODER_R": 0.5}
    options = [x for key, value in adapter.items() for x in (f"MODEL.TOKEN_ADAPTER.{key}", value)]
    options += ["MODEL.PRECISION", precision, "MODEL.MaskDINO.NUM_OBJECT_QUERIES", 300]
    options += ["INPUT.MIN_SIZE_TEST", 0 if size[1] < 100 else 800, "INPUT.MAX_SIZE_TEST", 1333]
    model = load_model(load_config(tiny_config, options))
    (output,) = model([model.prepare(np.zeros((*size, 3), dtype=np.uint8))])
    assert output["sem_seg"].shape[1:] == size and output["sem_seg"].isfinite().all()
    assert output["instances"].pred_boxes.tensor.isfinite().all()
    assert output["instances"].scores.isfinite().all()


def test_an_interrupted_sample_leaves_nothing_and_the_splits_differ(tmp_path, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(
        dataset, "SPLITS", {name: (seed, 3) for name, (seed, _) in dataset.SPLITS.items()}
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dataset, "draw_scene", interrupted)
        dataset.ensure_split("val")
    assert not any(path.is_dir() for path in dataset.split_folder("val").parent.iterdir())
    pictures = {
        p.read_bytes()
        for name in dataset.SPLITS
        for p in dataset.ensure_split(name).glob("images/*")
    }
    assert len(pictures) == 6


def test_a_log_with_a_cut_line_resumes(trained_config, tmp_path):
    cfg = load_config(trained_config)
    model, evaluation = load_model(cfg), Evaluation(cfg, "tiny_scenes", Outputs(tmp_path))
    expected = evaluation.run(model)
    (log,) = tmp_path.rglob("unfinished.jsonl")
    log.write_bytes(log.read_bytes()[:-50])
    passes = []
    model.backbone.register_forward_hook(lambda *_: passes.append(1))
    assert evaluation.run(model)["sem_seg"]["mIoU"] == expected["sem_seg"]["mIoU"]
    evaluation.discard()
    assert len(passes) == 1 and not log.exists()
