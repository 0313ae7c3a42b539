"""Each way in which Detectron2 registers a dataset gives the same classes, scores and targets."""

import json
import shlex
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import (
    load_coco_json,
    load_sem_seg,
    register_coco_instances,
    register_coco_panoptic,
    register_coco_panoptic_separated,
)
from PIL import Image

from tests.support.helpers import command, evaluate, score_outputs
from token_adapter import InputError
from token_adapter.cli import train_net
from token_adapter.d2 import Predictor, load_config, load_model
from token_adapter.d2.data.metadata import dataset_classes
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.training.mapper import TrainingMapper
from token_adapter.d2.engine.training.records import training_records
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.io.photos import read_photo, read_segment_ids
from token_adapter.sample.dataset import CATEGORIES, write_scenes

NAMES = [category["name"] for category in CATEGORIES]
THINGS = {
    "thing_classes": NAMES[:6],
    "thing_dataset_id_to_contiguous_id": {index + 1: index for index in range(6)},
}
SEMANTIC_ALONE = [
    "MODEL.MaskDINO.TEST.PANOPTIC_ON",
    False,
    "MODEL.MaskDINO.TEST.INSTANCE_ON",
    False,
]
INSTANCES_ALONE = [*SEMANTIC_ALONE[:2], "MODEL.MaskDINO.TEST.SEMANTIC_ON", False]


def stuff(names, first, ids=range(7, 11)):
    numbers = {category_id: first + index for index, category_id in enumerate(ids)}
    return {"stuff_classes": names, "stuff_dataset_id_to_contiguous_id": numbers}


PANOPTIC_METADATA = {
    "all as stuff": THINGS | stuff(NAMES, 0, range(1, 11)),
    "all in both lists": THINGS | {"thing_classes": NAMES} | stuff(NAMES, 6),
    "stuff after the things": THINGS | stuff(NAMES[6:], 6),
    "stuff from 0": THINGS | stuff(NAMES[6:], 0),
    "names alone": {"thing_classes": NAMES[:6], "stuff_classes": NAMES[6:]},
    "ids alone": THINGS | stuff([], 6) | {"thing_classes": []},
    "none": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four scenes, with label images of all classes and of the stuff alone."""
    write_scenes(folder := tmp_path_factory.mktemp("four"), 7, 4)
    for name in ("semantic", "stuff"):
        (folder / name).mkdir()
    for entry in json.loads((folder / "panoptic.json").read_text())["annotations"]:
        ids = read_segment_ids(folder / "panoptic" / entry["file_name"])
        labels = sum((ids == s["id"]) * (s["category_id"] - 1) for s in entry["segments_info"])
        for name, pixels in {"semantic": labels, "stuff": (labels - 5).clip(0)}.items():
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / entry["file_name"])
    return folder


@pytest.fixture(scope="module")
def outputs(folder):
    model = load_model("sample/panoptic")
    return [model([model.prepare(read_photo(path))])[0] for path in sorted(folder.glob("images/*"))]


def configure(name, *options, config="sample/panoptic"):
    return load_config(config, ["DATASETS.TRAIN", [name], "DATASETS.TEST", [name], *options])


def scores(cfg, outputs):
    results = score_outputs(Evaluation(cfg, cfg.DATASETS.TEST[0]), outputs)
    figures = {"panoptic_seg": "PQ", "segm": "AP", "sem_seg": "mIoU"}
    return {figure: results[task][figure] for task, figure in figures.items() if task in results}


def targets(cfg):
    """Return each image's pixels by class, as training sees them."""
    records, classes = training_records(cfg, "")
    by_image = [TrainingMapper(cfg)(record)["instances"] for record in records]
    return [
        {
            classes[index]["name"]: labels.gt_masks[labels.gt_classes == index].sum().item()
            for index in labels.gt_classes.tolist()
        }
        for labels in by_image
    ]


def own_files(folder, split="TEST"):
    files = {"IMAGES": "images", "PANOPTIC": "panoptic.json", "INSTANCES": "instances.json"}
    return [x for key in files for x in (f"DATASETS.{split}_FILES.{key}", folder / files[key])]


@pytest.fixture(scope="module")
def expected(folder, outputs):
    cfg = load_config("sample/panoptic", own_files(folder) + own_files(folder, "TRAIN"))
    assert scores(cfg, outputs)["PQ"] == pytest.approx(82.76, abs=0.01)
    return scores(cfg, outputs), targets(cfg)


def register_panoptic(folder, name, metadata):
    files = "images", "panoptic", "panoptic.json", "instances.json"
    register_coco_panoptic(name, metadata, *(str(folder / file) for file in files))


def register_separated(folder, name):
    files = "images", "panoptic", "panoptic.json", "stuff", "instances.json"
    metadata = THINGS | stuff(["things", *NAMES[6:]], 0, [0, 7, 8, 9, 10])
    register_coco_panoptic_separated(name, metadata, *(str(folder / file) for file in files))
    return f"{name}_separated"


@pytest.mark.parametrize("form", [*PANOPTIC_METADATA, "separated"])
def test_both_panoptic_forms_in_each_convention(folder, outputs, expected, form):
    if form == "separated":
        form = register_separated(folder, "four")
    else:
        register_panoptic(folder, form, PANOPTIC_METADATA[form])
    cfg = configure(form)
    assert model_classes(cfg).categories == CATEGORIES
    assert (scores(cfg, outputs), targets(cfg)) == expected
    things = [{k: v for k, v in image.items() if k in NAMES[:6]} for image in expected[1]]
    assert targets(configure(form, *INSTANCES_ALONE)) == things


def test_the_separated_form_with_jpegs_as_detectron2_needs_them(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "scenes")
    for photo in list(copy.glob("images/*")):
        Image.open(photo).save(photo.with_suffix(".jpg"), quality=98)
        photo.unlink()
    for path in copy.glob("*.json"):
        contents = json.loads(path.read_text())
        for image in contents["images"]:
            image["file_name"] = image["file_name"].replace(".png", ".jpg")
        path.write_text(json.dumps(contents))
    names = [register_separated(copy, "jpegs")]
    results = evaluate("sample/panoptic", tmp_path, "DATASETS.TRAIN", names, "DATASETS.TEST", names)
    figures = results["panoptic_seg"]["PQ"], results["segm"]["AP"]
    assert figures == pytest.approx((82.85, 58.21), abs=0.01)


def test_metadata_links_an_instance_file_of_other_names_by_id(folder, outputs, expected, tmp_path):
    """The original's ADE20K has `painting` in one, and `painting, picture` in the other."""
    copy = shutil.copytree(folder, tmp_path / "scenes")
    contents = json.loads((copy / "instances.json").read_text())
    contents["categories"][0]["name"] += ", sphere"
    (copy / "instances.json").write_text(json.dumps(contents))
    register_panoptic(copy, "other names", PANOPTIC_METADATA["all as stuff"])
    assert scores(configure("other names"), outputs) == expected[0]
    with pytest.raises(InputError, match="give the class one name in both"):  # nothing links them
        scores(load_config("sample/panoptic", own_files(copy)), outputs)


def test_a_loader_of_ones_own_may_number_things_and_stuff_apart(folder, outputs, expected):
    def load():
        for entry in json.loads((folder / "panoptic.json").read_text())["annotations"]:
            for segment in entry["segments_info"]:
                index = segment["category_id"] - 1
                segment.update(isthing=index < 6, category_id=index if index < 6 else index - 5)
            keys = {
                "file_name": "images",
                "pan_seg_file_name": "panoptic",
                "sem_seg_file_name": "stuff",
            }
            yield entry | {key: str(folder / keys[key] / entry["file_name"]) for key in keys}

    DatasetCatalog.register("apart", lambda: list(load()))
    MetadataCatalog.get("apart").set(thing_classes=NAMES[:6], stuff_classes=["things", *NAMES[6:]])
    cfg = configure("apart")
    assert scores(cfg, outputs) == {key: expected[0][key] for key in ("PQ", "mIoU")}
    assert targets(cfg) == expected[1]


def test_predict_names_a_ball_a_ball(folder, tiny_config):
    register_panoptic(folder, "stuff alone", PANOPTIC_METADATA["stuff after the things"])
    cfg = configure("stuff alone", config=tiny_config)
    assert Predictor(cfg).class_names == NAMES


def register_semantic(name, images, labels, names):
    DatasetCatalog.register(name, partial(load_sem_seg, str(labels), str(images), image_ext="png"))
    MetadataCatalog.get(name).set(stuff_classes=names, ignore_label=255)


def test_semantic_folders_are_scored_and_trained(folder, outputs, expected, tiny_config, tmp_path):
    register_semantic("folders", folder / "images", folder / "semantic", NAMES)
    cfg = configure("folders", *SEMANTIC_ALONE)
    assert (scores(cfg, outputs), targets(cfg)) == ({"mIoU": expected[0]["mIoU"]}, expected[1])

    (tmp_path / "recipe.yaml").write_text(
        f"""
        _BASE_: {tiny_config}
        MODEL:
          WEIGHTS: ""
          MaskDINO: {{SEMANTIC_CE_LOSS: True, TWO_STAGE: False, BOX_LOSS: False}}
        INPUT:
          DATASET_MAPPER_NAME: mask_former_semantic
          MIN_SIZE_TRAIN: (64, 80)
          CROP: {{ENABLED: True, TYPE: absolute, SIZE: "(64, 64)"}}
          COLOR_AUG_SSD: True
          SIZE_DIVISIBILITY: 64
        SOLVER: {{LR_SCHEDULER_NAME: WarmupPolyLR, MAX_ITER: 2}}
        DATASETS: {{TRAIN: [folders], TEST: [folders]}}
        """
    )
    words = ["--config-file", tmp_path / "recipe.yaml", "OUTPUT_DIR", tmp_path / "run"]
    train_net.main(list(map(str, words + SEMANTIC_ALONE)))
    last = json.loads((tmp_path / "run/metrics.json").read_text().splitlines()[-1])
    assert "loss_bbox" not in last and last["lr"] == pytest.approx(
        1e-5 * 0.5**0.9
    )  # the backbone's
    assert Predictor(tmp_path / "run/model").class_names == NAMES


@pytest.mark.parametrize("names", [["ball"], ["ground", "ball"]])
def test_one_semantic_class_beside_ignored_pixels_is_refused(folder, tmp_path, names):
    for path in folder.glob("semantic/*"):
        Image.open(path).point(lambda label: 255 if label else 0).save(tmp_path / path.name)
    register_semantic(name := f"binary {len(names)}", folder / "images", tmp_path, names)
    cfg = configure(name, *SEMANTIC_ALONE, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", len(names))
    with pytest.raises(InputError, match=r"scores? 100"):
        Evaluation(cfg, name)


def test_an_instance_set_has_its_things_however_it_is_registered(folder):
    labels, images = str(folder / "instances.json"), str(folder / "images")
    register_coco_instances("with stuff", PANOPTIC_METADATA["all as stuff"], labels, images)
    DatasetCatalog.register("lazy", partial(load_coco_json, labels, images, "lazy"))
    for name in ("with stuff", "lazy"):
        cfg = configure(name, *INSTANCES_ALONE, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 6)
        assert model_classes(cfg) == (CATEGORIES[:6], f"the training set {name}")
    assert [c["name"] for c in dataset_classes("cityscapes_fine_instance_seg_val")[:2]] == [
        "person",
        "rider",
    ]


@pytest.fixture(scope="module")
def stuff_first(folder, tmp_path_factory):
    """The scenes with the ids 1 to 4 for stuff, and 5 to 10 for things."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("stuff_first") / "scenes")
    for path in copy.glob("*.json"):
        contents = json.loads(path.read_text())
        for category in contents["categories"]:
            category["id"] = (category["id"] + 3) % 10 + 1
        for entry in contents["annotations"]:
            for label in entry.get("segments_info", [entry]):
                label["category_id"] = (label["category_id"] + 3) % 10 + 1
        path.write_text(json.dumps(contents))
    return copy


@pytest.mark.parametrize("has_training_files", [False, True])
def test_two_possible_orders_are_refused_with_both(
    stuff_first, outputs, expected, has_training_files, tiny_config, tmp_path
):
    options = ["DATASETS.TRAIN", [], *own_files(stuff_first)]
    options += own_files(stuff_first, "TRAIN") if has_training_files else []
    both = "DATASETS.CLASS_ORDER id.*DATASETS.CLASS_ORDER things_first"
    for use in (Predictor, partial(scores, outputs=outputs)):
        with pytest.raises(InputError, match=both):
            use(load_config("sample/panoptic", options))
    if has_training_files:  # training would keep the checkpoint's class layers
        with pytest.raises(InputError, match=both):
            training_records(cfg := load_config(tiny_config, options), cfg.MODEL.WEIGHTS)

    by_id = []  # the outputs of the same model, had it numbered its classes by id
    for output in outputs:
        ids, segments = output["panoptic_seg"]
        segments = [{**s, "category_id": (s["category_id"] + 4) % 10} for s in segments]
        instances = output["instances"][:]
        instances.pred_classes = (instances.pred_classes + 4) % 10
        labels = output["sem_seg"].roll(4, 0)
        by_id.append({"panoptic_seg": (ids, segments), "instances": instances, "sem_seg": labels})
    for order, results in {"id": by_id, "things_first": outputs}.items():
        cfg = load_config("sample/panoptic", [*options, "DATASETS.CLASS_ORDER", order])
        assert scores(cfg, results) == pytest.approx(expected[0])


@pytest.mark.parametrize(
    "name, first, count",
    [
        ("swinl_panoptic", "person", 133),
        ("r50_instance", "person", 80),
        ("r50_ade20k_semantic", "wall", 150),
    ],
)
def test_an_official_config_settles_the_order(test_data, name, first, count):
    cfg = load_config(test_data / f"reference/maskdino/{name}.yaml", ["MODEL.WEIGHTS", "any.pth"])
    classes = model_classes(cfg)
    assert (classes.names[0], len(classes.names)) == (first, count) and "training" in classes.origin


@pytest.mark.parametrize("training", ["files", "registered", "unregistered"])
def test_no_command_takes_the_test_sets_order_for_an_absent_training_sets(
    folder, tiny_config, tmp_path, training
):
    options = [*own_files(folder), "DATASETS.TRAIN", f"[absent {training}]"]
    if training == "files":
        options += own_files(tmp_path, "TRAIN")
    elif training == "registered":
        register_panoptic(tmp_path, "absent registered", {})
    output = ["--config", tiny_config, "--output", tmp_path / "model"]
    for run in (
        partial(evaluate, tiny_config, tmp_path / "scores"),
        partial(command, "predict", folder / "images", *output),
        partial(command, "save-model", *output),
    ):
        with pytest.raises(
            SystemExit, match="the order of the model's classes is unknown"
        ) as error:
            run(*options)
    assert not (tmp_path / "model").exists()
    command("save-model", *output, *options, *shlex.split(str(error.value).partition("add: ")[2]))
    assert model_classes(load_config(tmp_path / "model")).categories == CATEGORIES


def test_a_model_may_have_more_outputs_than_its_dataset_has_classes(folder, tiny_config):
    register_coco_instances("six", {}, folder / "instances.json", folder / "images")
    _, trained = training_records(cfg := configure("six", config=tiny_config), "")
    with pytest.raises(InputError, match=r"has 10 classes .* has 6") as error:
        model_classes(cfg)
    offer = shlex.split(str(error.value).partition("add: ")[2])
    classes = model_classes(configure("six", *offer, config=tiny_config))
    assert classes.categories == trained and classes.names[5:7] == [NAMES[5], "class 6"]


def test_a_saved_head_keeps_its_classes(tiny_config, tmp_path):
    contents = torch.load(tiny_config.with_suffix(".pth"))
    torch.save(contents | {"token_adapter_classes_v1": CATEGORIES[::-1]}, tmp_path / "run.pth")
    command("save-head", tmp_path / "run.pth", tmp_path / "head.safetensors")
    cfg = load_config(tiny_config, ["MODEL.WEIGHTS", tmp_path / "head.safetensors"])
    assert model_classes(cfg) == (CATEGORIES[::-1], "the checkpoint")
    with pytest.raises(InputError, match="same classes in another order"):
        Predictor(cfg, ["MODEL.CLASSES", NAMES, "MODEL.WEIGHTS", tmp_path / "run.pth"])
