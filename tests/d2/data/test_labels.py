"""Label files in the forms that tools write: the clean result, or a one-line refusal."""

import copy
import json
import random
import shlex
import zipfile

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Boxes, BoxMode, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from tests.support.helpers import score_outputs
from token_adapter import InputError
from token_adapter.d2 import load_config
from token_adapter.d2.config.loading import find_config
from token_adapter.d2.data.coco_json import read_categories
from token_adapter.d2.data.coco_labels import checked_instances
from token_adapter.d2.data.shapes import read_shape
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.training.mapper import TrainingMapper
from token_adapter.d2.engine.training.records import training_records
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.io.photos import segment_id_image
from token_adapter.io.writing import Outputs

NAMES, SIZE = ["cat", "dog", "emu"], (40, 60)
# image, class, box
OBJECTS = [(1, 0, [30, 20, 12, 9]), (1, 1, [8, 22, 15, 14]), (2, 2, [35, 15, 9, 20])]
OBJECTS += [(2, 0, [14, 12, 20, 8]), (3, 1, [25, 18, 10, 10]), (3, 1, [40, 25, 16, 12])]
TASKS = "MODEL.MaskDINO.TEST"


def box_mask(x, y, width, height):
    mask = np.zeros(SIZE, np.uint8, order="F")
    mask[y : y + height, x : x + width] = 1
    return mask


def clean():
    annotations = [
        {
            "id": index + 1,
            "image_id": image,
            "category_id": category + 1,
            "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
            **{"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0},
        }
        for index, (image, category, (x, y, w, h)) in enumerate(OBJECTS)
    ]
    return {
        "images": [
            {"id": i, "file_name": f"{i}.png", "height": 40, "width": 60} for i in (1, 2, 3)
        ],
        "annotations": annotations,
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(NAMES)],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    for index in (1, 2, 3):
        Image.new("RGB", SIZE[::-1], "teal").save(folder / f"{index}.png")
    return folder


def configure(folder, *options, panoptic=False, **files):
    """`TEST_INSTANCES=contents` writes a file and names it."""
    words = [
        "MODEL.SEM_SEG_HEAD.NUM_CLASSES",
        3,
        "MODEL.WEIGHTS",
        "names-no-classes.pth",
        f"{TASKS}.SEMANTIC_ON",
        panoptic,
    ]
    for key, contents in files.items():
        (folder / f"{key}.json").write_text(json.dumps(contents))
        node = f"DATASETS.{key.split('_')[0]}_FILES"
        words += [f"{node}.IMAGES", folder, f"{node}.{key.split('_')[1]}", folder / f"{key}.json"]
    return load_config("sample/panoptic", [*words, f"{TASKS}.PANOPTIC_ON", panoptic, *options])


def found_in(file_name):
    """What a model of the classes `NAMES` finds: each object, the later ones further off."""
    own = [(i, c, box) for i, (image, c, box) in enumerate(OBJECTS) if f"{image}.png" in file_name]
    boxes = [[x + i // 2, y, w, h] for i, _, (x, y, w, h) in own]
    masks = torch.from_numpy(np.array([box_mask(*box) for box in boxes], bool))
    instances = Instances(
        SIZE,
        pred_masks=masks,
        pred_boxes=Boxes(BoxMode.convert(torch.tensor(boxes), BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)),
        pred_classes=torch.tensor([c for _, c, _ in own]),
        scores=torch.tensor([0.9 - 0.1 * i for i, _, _ in own]),
    )
    segments = [{"id": i + 1, "category_id": c} for i, (_, c, _) in enumerate(own)]
    ids = (masks * torch.tensor([1, 2])[:, None, None]).amax(dim=0)
    scores = torch.zeros(3, *SIZE).index_add(0, instances.pred_classes, masks.float())
    return {"instances": instances, "panoptic_seg": (ids, segments), "sem_seg": scores}


def score(cfg, output=None):
    evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0], output and Outputs(output))
    metrics = score_outputs(evaluation, [found_in(one["file_name"]) for one in evaluation.records])
    return {
        task: values.get("AP", values.get("PQ", values.get("mIoU")))
        for task, values in metrics.items()
    }


def targets(cfg):
    records, classes = training_records(cfg, "")
    items = [(record["file_name"], TrainingMapper(cfg)(record)["instances"]) for record in records]
    return sorted(
        (file, classes[index]["name"].lower().strip(), mask.numpy().tobytes())
        for file, instances in items
        for index, mask in zip(instances.gt_classes, instances.gt_masks, strict=True)
    )


def in_one(change):
    return lambda contents, rng: change(rng.choice(contents["annotations"][:5]))


def polygon(change):
    def apply(one):
        x, y, w, h = OBJECTS[one["number"]][2]
        one["segmentation"] = change([x, y, x + w, y, x + w, y + h, x, y + h])

    return in_one(apply)


def boxed(change):
    return in_one(lambda one: one.update(bbox=change(*OBJECTS[one["number"]][2])))


def run_lengths(change):
    def apply(one):
        mask = box_mask(*OBJECTS[one["number"]][2])
        edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=1))
        one["segmentation"] = change(
            np.diff(edges, prepend=0).tolist(), rle.encode(mask)["counts"].decode()
        )

    return in_one(apply)


def renumber(contents, rng):
    ids = dict(zip([1, 2, 3], rng.sample([0, 5, 2, 90, "a7"], 3), strict=True))
    for category in contents["categories"]:
        category["id"] = ids.get(category["id"], category["id"])
    for one in contents["annotations"]:
        one["category_id"] = ids.get(one["category_id"], one["category_id"])


def pairs(points):
    return np.reshape(points, (-1, 2)).tolist()


PLACEHOLDER = {"image_id": 3, "category_id": 1, "segmentation": [], "area": 0, "bbox": [0] * 4}
EQUIVALENT = [
    in_one(lambda one: one.update(image_id=str(one["image_id"]))),
    in_one(lambda one: one.update(image_id=float(one["image_id"]))),
    in_one(lambda one: one.update(id=0)),
    in_one(lambda one: one.update(iscrowd=None, area=None, bbox=None)),
    in_one(lambda one: one.update(iscrowd="false", area="", bbox=[0, 0, 0, 0])),
    in_one(lambda one: one.update(ignore=0, attributes={"categories": ["x"]})),
    boxed(lambda x, y, w, h: [x + w, y + h, -w, str(-h)]),
    polygon(lambda points: points),
    polygon(pairs),
    polygon(lambda points: [pairs(points)]),
    polygon(lambda points: [[], [3, 4], list(map(str, points))]),
    run_lengths(lambda counts, _: {"size": ["40", 60.0], "counts": counts}),
    run_lengths(lambda _, text: [{"size": SIZE, "counts": text}]),
    lambda contents, _: contents["annotations"].append(dict(PLACEHOLDER)),
    lambda contents, _: contents["categories"][1].update(name=" DOG"),
    lambda contents, _: contents["images"][0].update(id="1", height="40", width=60.0),
    lambda contents, rng: rng.shuffle(contents["images"]),
    lambda contents, _: contents["categories"].reverse(),
    renumber,
]
BROKEN = [
    (in_one(lambda one: one.update(image_id=None)), "has no 'image_id'"),
    (in_one(lambda one: one.update(image_id=1.5)), "whole number or text"),
    (in_one(lambda one: one.update(category_id=77)), "category 77"),
    (in_one(lambda one: one.update(iscrowd=2)), "0 or 1"),
    (in_one(lambda one: one.update(bbox=[0, 0, 5, 5])), "but its mask is at"),
    (boxed(lambda x, y, w, h: [x, y, x + w, y + h]), "two corners"),
    (boxed(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), "a centre"),
    (in_one(lambda one: one.update(bbox=[1, 2, 3])), "x, y, width and height"),
    (in_one(lambda one: one.update(segmentation=None, area=9)), "no segmentation"),
    (in_one(lambda one: one.update(segmentation=[[1, 2, 3, 4]], area=9)), "no segmentation"),
    (in_one(lambda one: one.update(segmentation=5)), "wrong kind"),
    (polygon(lambda points: [[*points, 7]]), "9 numbers"),
    (polygon(lambda points: [[*points[1:], None]]), "finite numbers"),
    (polygon(lambda points: [[value / 60 for value in points]]), "in pixels"),
    (polygon(lambda points: [[value + 1e9 for value in points]]), "outside its 60 x 40"),
    (run_lengths(lambda counts, _: {"size": SIZE[::-1], "counts": counts}), "mask of size"),
    (run_lengths(lambda counts, _: {"size": SIZE, "counts": counts[:-1]}), "do not cover"),
    (run_lengths(lambda _, text: {"size": SIZE, "counts": text[2:]}), "run lengths"),
    (
        lambda c, _: [one.update(iscrowd=True) for one in c["annotations"]],
        "every object is a crowd",
    ),
    (
        in_one(
            lambda one: one.update(attributes={"rotation": 20}, segmentation=[[1, 1, 9, 1, 9, 9]])
        ),
        "polygon and a 'rotation'",
    ),
    (lambda c, _: c["images"][0].update(ignore_regions=[[1, 1, 5, 5]]), "cannot follow"),
    (lambda c, _: c["images"][0].update(neg_category_ids=[77]), "77 in 'neg_category_ids'"),
    (lambda c, _: c["categories"].append({**c["categories"][0], "name": "x"}), "same id"),
    (lambda c, _: c["images"][1].update(height=50, width=70), "its annotations say|mask of size"),
]


@pytest.fixture(scope="module")
def expected(folder):
    cfg = configure(folder, TRAIN_INSTANCES=clean(), TEST_INSTANCES=clean())
    assert 50 < score(cfg)["segm"] < 95 and len(targets(cfg)) == len(OBJECTS)
    return score(cfg), targets(cfg)


def rewritten(rng, first):
    contents = clean()
    for index, one in enumerate(contents["annotations"]):
        one["number"] = index
    for change in {first, *rng.sample(range(len(EQUIVALENT)), 4)}:
        EQUIVALENT[change](contents, rng)
    return contents


@pytest.mark.parametrize("seed", range(len(EQUIVALENT)))
def test_equivalent_forms_give_the_clean_result(folder, expected, seed):
    contents = rewritten(random.Random(seed), seed)
    assert score(configure(folder, TRAIN_INSTANCES=clean(), TEST_INSTANCES=contents)) == expected[0]
    assert targets(configure(folder, TRAIN_INSTANCES=contents)) == expected[1]


@pytest.mark.parametrize("seed", range(len(BROKEN)))
def test_broken_forms_are_refused_in_one_line(folder, seed):
    rng, (change, cause) = random.Random(seed), BROKEN[seed]
    change(contents := rewritten(rng, 0), rng)
    for use, key in ((score, "TEST_INSTANCES"), (targets, "TRAIN_INSTANCES")):
        with pytest.raises(InputError, match=cause) as refusal:
            use(configure(folder, **{key: contents}))
        assert "\n" not in str(refusal.value)


@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 300), st.floats(0, 1))
def test_any_run_lengths_of_pycocotools_pass_unchanged(seed, height, width, share):
    mask = np.random.RandomState(seed).rand(height, width) < share**4
    text = rle.encode(np.asfortranarray(mask))["counts"].decode()
    shape, _ = read_shape({"size": [height, width], "counts": text}, (height, width))
    assert shape["counts"] == text if mask.any() else shape is None


def test_what_is_left_out_is_counted(folder, expected, caplog):
    contents = clean()
    contents["annotations"] += [
        PLACEHOLDER,
        PLACEHOLDER,
        {**contents["annotations"][0], "image_id": 9},
    ]
    assert score(configure(folder, TEST_INSTANCES=contents)) == expected[0]
    assert "neither a mask nor a box, left out: 2, first annotation 'number 7'" in caplog.text
    assert "does not list, left out: 1, first annotation 1 of image 9" in caplog.text


@pytest.mark.parametrize("names", [["cats", "emus", "dogs"], ["cat", "emu's", "dogs: all"]])
@pytest.mark.parametrize("trained", ["files", "registered"])
def test_other_names_are_refused_with_a_mapping_that_works(folder, expected, names, trained):
    contents, order = clean(), [0, 2, 1]
    for category, name in zip(contents["categories"], names, strict=True):
        category["name"] = name
    for one in contents["annotations"]:
        one["category_id"] = order[one["category_id"] - 1] + 1
    MetadataCatalog.get("three_animals").set(thing_classes=NAMES)
    files = {"TRAIN_INSTANCES": clean()} if trained == "files" else {}

    def scored(*options):
        options = "DATASETS.TRAIN", ["three_animals"], *options
        return score(configure(folder, *options, TEST_INSTANCES=contents, **files))

    with pytest.raises(InputError, match="does not have by name") as refusal:
        scored()
    offer = shlex.split(str(refusal.value).partition("check and add: ")[2])
    assert scored(offer[0], offer[1].replace("?", "dog")) == expected[0]


def test_a_mapping_is_read_from_a_file_and_renames_a_detectors_prompts(folder, tmp_path):
    (tmp_path / "own.yaml").write_text(
        f"_BASE_: {find_config('coco/owl/vit_base')}\n"
        "DATASETS: {TEST: [two_animals], CLASS_MAP: {Cat: big cat, 1.5 m: tall}}"
    )
    MetadataCatalog.get("two_animals").set(thing_classes=["cat", "1.5 m", "emu"])
    (tmp_path / "dumped.yaml").write_text(load_config(tmp_path / "own.yaml").dump())
    cfg = load_config(tmp_path / "dumped.yaml")
    assert model_classes(cfg).names == ["big cat", "tall", "emu"]


def test_a_file_without_labels_is_matched_by_name_too(folder, tmp_path):
    contents = {**clean(), "annotations": []}
    contents["categories"][0]["name"] = "cats"
    with pytest.raises(InputError, match='"cats": "cat"'):
        score(configure(folder, "MODEL.CLASSES", NAMES, TEST_INSTANCES=contents), tmp_path)


def bare_boxes(change):
    contents = clean()
    for one in contents["annotations"]:
        del one["segmentation"]
        one.update(change(*one["bbox"]))
    return checked_instances(contents, "file")["annotations"]


def turned(x, y, w, h):
    return [x + (w - h) / 2, y + (h - w) / 2, h, w]


@pytest.mark.parametrize(
    "change",
    [
        lambda *box: {"bbox": turned(*box), "attributes": {"rotation": 90.0}},
        lambda *box: {"bbox": turned(*box), "attributes": {"rotation": "-270"}},
        lambda *box: {"attributes": {"rotation": 180, "difficult": "0"}, "angle": 0},
        lambda x, y, w, h: {"bbox": [x, y, x + w, y + h], "bbox_mode": 0},
        lambda x, y, w, h: {"bbox": [x, y, x + w, y + h], "bbox_mode": "BoxMode.XYXY_ABS"},
    ],
)
def test_boxes_in_a_stated_form_are_the_plain_ones(change):
    assert bare_boxes(change) == bare_boxes(lambda *_: {})


def test_a_rotated_box_is_the_upright_one_around_its_corners():
    read = bare_boxes(lambda *_: {"attributes": {"rotation": 30}})
    for one, (_, _, (x, y, w, h)) in zip(read, OBJECTS, strict=True):
        offsets = np.array([w + h * 1j, w - h * 1j, -w + h * 1j, -w - h * 1j]) / 2
        corners = x + w / 2 + (y + h / 2) * 1j + offsets * np.exp(1j * np.pi / 6)
        around = [
            corners.real.min(),
            corners.imag.min(),
            np.ptp(corners.real),
            np.ptp(corners.imag),
        ]
        assert one["bbox"] == pytest.approx(around)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda *_: {"angle": 0.5}, "'angle', in a convention"),
        (lambda *_: {"rotation": 45}, "'rotation', in a convention"),
        (lambda *box: {"rbbox": [*box, 10]}, "'rbbox', in a convention"),
        (lambda *_: {"bbox_format": "cxcywh"}, "not XYWH_ABS or XYXY_ABS"),
        (lambda *box: {"bbox": [value / 60 for value in box]}, "shares of the image"),
        (lambda x, y, w, h: {"bbox": [x, y, x + w, y + h]}, "two corners"),
    ],
)
def test_boxes_in_an_unclear_form_are_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        bare_boxes(change)


@pytest.mark.parametrize(
    "mark", [{"ignore": 1}, {"isCrowd": True}, {"attributes": {"difficult": "true"}}]
)
def test_an_object_to_pass_over_counts_as_a_crowd(folder, expected, mark):
    marked, crowded = clean(), clean()
    marked["annotations"][5].update(mark)
    crowded["annotations"][5].update(iscrowd=1)
    scores = [score(configure(folder, TEST_INSTANCES=one)) for one in (marked, crowded)]
    assert scores[0] == scores[1] != expected[0]


def test_two_classes_that_match_one_of_the_models_are_named(folder, caplog):
    contents = clean()
    contents["categories"][2]["name"] = "Cat"
    score(configure(folder, TRAIN_INSTANCES=clean(), TEST_INSTANCES=contents))
    assert "several classes named 'cat', which count as one" in caplog.text


def test_a_test_set_may_have_fewer_classes_and_results_carry_its_ids(folder, tmp_path):
    contents = clean()
    contents["categories"] = [{"id": 8, "name": "emu"}]
    contents["annotations"] = [{**contents["annotations"][2], "category_id": 8}]
    cfg = configure(folder, "MODEL.CLASSES", NAMES, TEST_INSTANCES=contents)
    assert score(cfg, tmp_path)["segm"] == pytest.approx(70)  # IoU 0.8
    (saved,) = json.loads(next(tmp_path.rglob("coco_instances_results.json")).read_text())
    assert saved["category_id"] == 8


def test_evaluation_needs_no_training_labels(folder, expected):
    renumber(contents := clean(), random.Random(1))
    cfg = configure(folder, TRAIN_INSTANCES=clean(), TEST_INSTANCES=contents)
    path = folder / "TRAIN_INSTANCES.json"
    path.write_text(path.read_text().replace('"category_id"', '"never read"'))
    assert [category["name"] for category in read_categories(path)] == NAMES
    assert score(cfg) == expected[0] and model_classes(cfg).names == NAMES
    gone = ["DATASETS.TRAIN_FILES.IMAGES", "gone", "DATASETS.TRAIN_FILES.INSTANCES", "gone.json"]
    with pytest.raises(InputError, match=r"gone\.json: No such file.*is unknown") as refusal:
        score(configure(folder, *gone, TEST_INSTANCES=clean()))
    offer = shlex.split(str(refusal.value).partition("add: ")[2])
    assert score(configure(folder, *gone, *offer, TEST_INSTANCES=clean())) == expected[0]
    with pytest.raises(InputError, match=r"gone_train\w* needs gone\.json"):
        targets(configure(folder, *gone))


def test_two_configs_whose_files_share_a_name_keep_their_own(folder, expected, tmp_path):
    first, contents = configure(folder, TEST_INSTANCES=clean()), clean()
    del contents["annotations"][0]
    second = configure(tmp_path, "DATASETS.TEST_FILES.IMAGES", folder, TEST_INSTANCES=contents)
    assert score(first) == expected[0] != score(second)


@pytest.mark.parametrize("how", ["catalogue", "named", "file"])
def test_datasets_registered_through_detectron2_are_read_and_scored(folder, expected, how):
    def records():
        own = {index: [] for index in (1, 2, 3)}
        for image, category, (x, y, w, h) in OBJECTS:
            box = {"bbox": np.array([x, y, x + w, y + h]), "bbox_mode": BoxMode.XYXY_ABS}
            number = np.int64(2 - category if how == "named" else category)
            own[image].append({**box, "category_id": number, "segmentation": box_mask(x, y, w, h)})
        return [{"file_name": folder / f"{i}.png", "annotations": own[i]} for i in own]

    if how == "file":
        contents = clean()
        contents["annotations"][0]["image_id"] = "1"
        (folder / "stock.json").write_text(json.dumps(contents))
        register_coco_instances(how, {}, folder / "stock.json", folder)
    else:
        DatasetCatalog.register(how, records)
    if how == "named":
        MetadataCatalog.get(how).thing_classes = NAMES[::-1]
    cfg = configure(folder, "DATASETS.TEST", [how], "DATASETS.TRAIN", [how])
    assert len(targets(cfg)) == len(OBJECTS)
    cfg.MODEL.CLASSES = NAMES
    assert score(cfg) == expected[0]


def panoptic(folder):
    """`cat` is stuff, and comes first."""
    contents = {**clean(), "annotations": []}
    contents["categories"][0]["isthing"] = 0
    (folder / "TEST_PANOPTIC").mkdir(exist_ok=True)
    for image in (1, 2, 3):
        own = [one for one in clean()["annotations"] if one["image_id"] == image]
        ids = sum(one["id"] * box_mask(*one["bbox"]).astype(int) for one in own)
        segment_id_image(ids).save(folder / f"TEST_PANOPTIC/{image}.png")
        segments = [{key: one[key] for key in ("id", "category_id", "area")} for one in own]
        entry = {"image_id": image, "file_name": f"{image}.png", "segments_info": segments}
        contents["annotations"].append(entry)
    return contents


def test_panoptic_files_in_other_forms_and_orders(folder):
    def scored(contents, *options):
        return score(configure(folder, *options, panoptic=True, TEST_PANOPTIC=contents))

    plain, by_id = panoptic(folder), ("DATASETS.CLASS_ORDER", "id")
    wanted = scored(plain, *by_id)
    things_first = scored(plain, "DATASETS.CLASS_ORDER", "things_first")
    assert wanted["panoptic_seg"] > 75 > things_first["panoptic_seg"]
    assert scored(plain, "MODEL.CLASSES", NAMES) == pytest.approx(wanted)
    other = copy.deepcopy(plain)
    for image, entry, category in zip(*(other[key] for key in plain), strict=True):
        image["id"] = entry["image_id"] = f"frankfurt_{image['id']}"
        category["name"] = category["id"] % 2  # two classes of one name
        entry["segments_info"][0]["area"] = 5000
    assert scored(other, *by_id) == wanted
    other["annotations"][0]["segments_info"][0]["id"] = 44
    with pytest.raises(InputError, match=r"1\.png lacks its segment 44"):
        scored(other, *by_id)


def test_classes_of_one_name_keep_their_own_figures(folder):
    contents = clean()
    contents["categories"][2]["name"] = "cat"
    cfg = configure(folder, TEST_INSTANCES=contents)
    evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0])
    scores = score_outputs(evaluation, [found_in(r["file_name"]) for r in evaluation.records])
    assert {"AP-cat (id 1)", "AP-dog", "AP-cat (id 3)"} < scores["segm"].keys()


def test_a_file_without_labels_gets_the_test_servers_formats(folder, tmp_path):
    contents = panoptic(folder)
    del contents["annotations"]
    options = "DATASETS.CLASS_ORDER", "id", "DATASETS.TEST_FILES.PANOPTIC", folder / "dev.json"
    (folder / "dev.json").write_text(json.dumps(contents))
    assert score(configure(folder, *options, panoptic=True, TEST_PANOPTIC={}), tmp_path) == {}
    assert len(json.loads(next(tmp_path.rglob("coco_instances_results.json")).read_text())) == len(
        OBJECTS
    )
    with zipfile.ZipFile(next(tmp_path.rglob("panoptic_results.zip"))) as archive:
        entry = json.loads(archive.read("panoptic_results.json"))["annotations"][1]
        picture = Image.open(archive.open(f"panoptic_results/{entry['file_name']}"))
        assert np.array_equal(np.array(picture)[..., 0], found_in("2.png")["panoptic_seg"][0])
    assert (entry["image_id"], [one["category_id"] for one in entry["segments_info"]]) == (
        2,
        [3, 1],
    )


def test_results_spell_ids_as_the_label_file_does(folder, expected, tmp_path):
    contents, image_ids = clean(), {1: "007", 2: "12", 3: "7"}
    for entry in contents["images"]:
        entry["id"] = image_ids[entry["id"]]
    for entry in contents["categories"]:
        entry["id"] = str(entry["id"] + 8)  # as text, 10 would come before 9
    for entry in contents["annotations"]:
        entry.update(
            image_id=image_ids[entry["image_id"]], category_id=str(entry["category_id"] + 8)
        )
    assert score(configure(folder, TEST_INSTANCES=contents), tmp_path) == expected[0]
    results = next(tmp_path.rglob("coco_instances_results.json"))
    read = COCO(folder / "TEST_INSTANCES.json").loadRes(str(results))
    assert set(read.catToImgs) == {"9", "10", "11"} and set(read.imgToAnns) == {"007", "12", "7"}
