"""The evaluators, fed the ground truth and a known perturbation of it."""

import json

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_coco_panoptic
from detectron2.data.datasets.builtin_meta import _get_builtin_metadata
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.helpers import score_outputs
from token_adapter import InputError
from token_adapter.d2 import load_config
from token_adapter.d2.data.datasets import load_records
from token_adapter.d2.data.metadata import dataset_classes
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.evaluation.scores import headline_scores, task_metrics
from token_adapter.d2.modeling.result import Result
from token_adapter.io.photos import read_segment_ids
from token_adapter.metrics.ap import Objects, ap_summary
from token_adapter.metrics.iou import iou_summary, match_pixels, resampled_miou
from token_adapter.metrics.pq import pq_summary

IMAGES = 10


@pytest.fixture(scope="session")
def coco(test_data):
    root, polygons = test_data / "data/coco", test_data / "data/polygons/coco"
    instances = "annotations/instances_val2017.json"
    files = ["val2017", "panoptic_val2017", "annotations/panoptic_val2017.json", instances]
    metadata = _get_builtin_metadata("coco_panoptic_standard")
    register_coco_panoptic("real_panoptic", metadata, *(str(root / file) for file in files))
    register_coco_instances("real_polygons", {}, polygons / instances, polygons / "val2017")


@pytest.fixture
def dataset(request):
    request.getfixturevalue("scenes" if request.param == "tiny_scenes" else "coco")
    return request.param


def score(dataset, task, outputs):
    """Score `outputs` for the first images, as those of a model with the dataset's classes."""
    classes = dataset_classes(dataset) if load_records(dataset) else []
    switches = {f"{one.upper()}_ON": one == task for one in ("instance", "panoptic", "semantic")}
    cfg = load_config("sample/panoptic", ["TEST.MAX_IMAGES", len(outputs), "DATASETS.TRAIN", []])
    cfg.MODEL.MaskDINO.TEST.update(switches)
    cfg.DATASETS.TEST, cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = (dataset,), len(classes)
    return score_outputs(Evaluation(cfg, dataset), outputs)


def panoptic_output(record, shift):
    """The ground truth; with a shift, moved to the right and without every fourth segment."""
    truth = np.roll(read_segment_ids(record["pan_seg_file_name"]), shift, axis=1)
    ids, segments = np.zeros_like(truth), []
    for index, segment in enumerate(record["segments_info"], start=1):
        if not (shift and index % 4 == 0):
            ids[truth == segment["id"]] = index
            segments.append(
                {**{key: segment[key] for key in ("category_id", "isthing")}, "id": index}
            )
    return {"panoptic_seg": (torch.from_numpy(ids), segments)}


def class_map(record, shift, void):
    ids, segments = panoptic_output(record, shift)["panoptic_seg"]
    classes = {segment["id"]: segment["category_id"] for segment in segments}
    return torch.tensor([classes.get(i, void) for i in range(int(ids.max()) + 1)])[ids.long()]


@pytest.mark.parametrize(
    "dataset", ["tiny_scenes", "real_polygons", "real_panoptic"], indirect=True
)
@pytest.mark.parametrize("shift", [0, 3])
def test_ap_equals_pycocotools(dataset, shift):
    records, metadata = load_records(dataset, IMAGES), MetadataCatalog.get(dataset)
    indices = {c["id"]: index for index, c in enumerate(dataset_classes(dataset))}
    truth, outputs, direct = COCO(metadata.json_file), [], {"bbox": [], "segm": []}
    for record in records:
        labels = [a for a in truth.imgToAnns[record["image_id"]] if not a["iscrowd"]]
        size = tuple(truth.imgs[record["image_id"]][key] for key in ("height", "width"))
        masks = np.array([np.roll(truth.annToMask(a), shift, axis=1) for a in labels], dtype=bool)
        boxes = torch.tensor([a["bbox"] for a in labels]).view(-1, 4) + torch.tensor(
            [shift, 0, 0, 0.0]
        )
        scores = torch.rand(len(labels))
        classes = [indices[a["category_id"]] for a in labels]
        instances = Instances(
            size,
            scores=scores,
            pred_classes=torch.tensor(classes),
            pred_masks=torch.from_numpy(masks),
            pred_boxes=Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)),
        )
        outputs.append({"instances": instances})
        for a, mask, box, value in zip(labels, masks, boxes.tolist(), scores.tolist(), strict=True):
            base = {"image_id": a["image_id"], "category_id": a["category_id"], "score": value}
            direct["bbox"].append({**base, "bbox": box})
            direct["segm"].append({**base, "segmentation": rle.encode(np.asfortranarray(mask))})

    metrics = score(dataset, "instance", outputs)
    for task, results in direct.items():
        scorer = COCOeval(truth, truth.loadRes(results), task)
        scorer.params.imgIds = [record["image_id"] for record in records]
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        six = [metrics[task][f"AP{kind}"] for kind in ("", 50, 75, "s", "m", "l")]
        assert np.nan_to_num(six, nan=-100) == pytest.approx(100 * scorer.stats[:6])
        assert metrics[task]["AP"] < 90 if shift else metrics[task]["AP"] == pytest.approx(100)


# PQ, PQ_th and PQ_st with a shift are what panopticapi's pq_compute gives for the same maps.
@pytest.mark.parametrize(
    "dataset, shift, expected",
    [
        ("tiny_scenes", 0, (100, 100, 100)),
        ("real_panoptic", 0, (100, 100, 100)),
        ("tiny_scenes", 3, (71.61046, 58.96611, 90.57699)),
        ("real_panoptic", 3, (60.56301, 51.98117, 69.14485)),
    ],
    indirect=["dataset"],
)
def test_pq_equals_panopticapi(dataset, shift, expected):
    records = load_records(dataset, IMAGES)
    outputs = [panoptic_output(record, shift) for record in records]
    metrics = score(dataset, "panoptic", outputs)["panoptic_seg"]
    assert (metrics["PQ"], metrics["PQ_th"], metrics["PQ_st"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dataset", ["tiny_scenes", "real_panoptic"], indirect=True)
@pytest.mark.parametrize("shift", [0, 3])
def test_miou_equals_a_loop(dataset, shift):
    records, classes = load_records(dataset, 3), len(MetadataCatalog.get(dataset).stuff_classes)
    maps = [class_map(record, shift, void=0) for record in records]
    outputs = [{"sem_seg": (one == torch.arange(classes)[:, None, None]).float()} for one in maps]
    figures = score(dataset, "semantic", outputs)["sem_seg"]
    miou = figures["mIoU"]

    truth = torch.cat([class_map(record, 0, void=-1).flatten() for record in records])
    predicted, truth = torch.cat([one.flatten() for one in maps])[truth >= 0], truth[truth >= 0]
    ious = [
        float(((truth == k) & (predicted == k)).sum() / ((truth == k) | (predicted == k)).sum())
        for k in truth.unique().tolist()
    ]
    assert miou == pytest.approx(100 * np.mean(ious))
    kinds, sizes = truth.unique(return_counts=True)
    hits = torch.tensor([(predicted[truth == k] == k).sum() for k in kinds])
    unions = torch.tensor([((truth == k) | (predicted == k)).sum() for k in kinds])
    expected = (
        hits.sum() / sizes.sum(),
        (hits / sizes).mean(),
        (hits / unions) @ (sizes / len(truth)),
    )
    assert [figures[name] / 100 for name in ("pACC", "mACC", "fwIoU")] == pytest.approx(
        [*map(float, expected)]
    )
    assert miou < 95 if shift else miou == 100


def test_the_samples_two_label_files_agree(scenes):
    truth = COCO(scenes / "instances.json")
    for entry in json.loads((scenes / "panoptic.json").read_text())["annotations"]:
        ids = read_segment_ids(scenes / "panoptic" / entry["file_name"])
        assert {s["id"]: s["area"] for s in entry["segments_info"]} == dict(
            zip(*np.unique(ids, return_counts=True), strict=True)
        )
        things = [s for s in entry["segments_info"] if s["category_id"] in truth.cats]
        for segment, instance in zip(things, truth.imgToAnns[entry["image_id"]], strict=True):
            assert (truth.annToMask(instance) == (ids == segment["id"])).all()


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(4))
def test_matching_equals_pycocotools_with_crowds_ties_and_all_sizes(task, seed):
    random = np.random.RandomState(seed)

    def shape(image, box):
        x, y, w, h = box
        (mask,) = rle.frPyObjects([[x, y, x + w, y, x + w, y + h, x, y + h]], 256, 256)
        own = {"image_id": image, "category_id": int(random.randint(2)), "area": w * h}
        return own | ({"bbox": box} if task == "bbox" else {"segmentation": mask})

    truths, found = [], []
    for image, box in enumerate(random.choice([8, 32, 40, 96, 110], (60, 4)).tolist()):
        crowd = int(random.rand() < 0.15)
        truths.append({**shape(image % 4, box), "iscrowd": crowd, "id": image + 1})
        for _ in range(3):
            moved = (box + random.randint(-3, 4, 4)).tolist()
            found.append({**shape(image % 4, moved), "score": random.randint(8) / 8})
    images = [{"id": index, "height": 256, "width": 256} for index in range(4)]

    def objects(listed, image):
        own = [one for one in listed if one["image_id"] == image]
        values = {
            key: torch.tensor([one.get(key, 0) for one in own])
            for key in ("category_id", "score", "iscrowd", "area")
        }
        boxes = torch.tensor([one.get("bbox", [0] * 4) for one in own]).view(-1, 2, 2).cumsum(dim=1)
        masks = [one.get("segmentation") for one in own]
        parts = values["score"], values["iscrowd"], masks, values["area"]
        return Result(Objects(values["category_id"], boxes.flatten(1), *parts))

    metric = task_metrics(["instance"], most=20)[task == "segm"]
    tallies = [metric.match(objects(found, index), objects(truths, index)) for index in range(4)]
    labels = COCO()
    labels.dataset = {"info": {}, "images": images, "annotations": truths}
    labels.dataset["categories"] = [{"id": index} for index in range(3)]
    labels.createIndex()
    scorer = COCOeval(labels, labels.loadRes(found), task)
    scorer.params.maxDets = [20]
    scorer.evaluate(), scorer.accumulate()
    expected = 100 * scorer.eval["precision"][:, :, :2, :, 0]  # IoUs, recalls, classes, sizes
    figures, by_class = ap_summary(tallies)
    parts = expected[..., 0], expected[0, ..., 0], expected[5, ..., 0], *expected.T[1:]
    assert [*figures.values()] == pytest.approx([part[part >= 0].mean() for part in parts])
    assert [*by_class.values()] == pytest.approx(expected[..., 0].mean(axis=(0, 1)))


def row_of_objects(folder, count, masks):
    """One image of 2 x 4 objects of one class, and the results that equal them."""
    Image.new("RGB", (2 * count, 4)).save(folder / "row.png")
    pixels = torch.eye(count, dtype=torch.bool).repeat_interleave(2, dim=1)[:, None].repeat(1, 4, 1)
    boxes = [[2 * index, 0, 2 * index + 2, 4] for index in range(count)]
    annotations = [
        {"image_id": 1, "category_id": 5, "bbox": [x, 0, 2, 4]}
        | ({"segmentation": [[x, 0, right, 0, right, 4, x, 4]]} if masks else {})
        for x, _, right, _ in boxes
    ]
    images = [{"id": 1, "file_name": "row.png", "height": 4, "width": 2 * count}]
    contents = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 5, "name": "a"}],
    }
    (folder / "row.json").write_text(json.dumps(contents))
    options = [
        "DATASETS.TEST_FILES.IMAGES",
        folder,
        "DATASETS.TEST_FILES.INSTANCES",
        folder / "row.json",
    ]
    fields = {"scores": torch.rand(count), "pred_classes": torch.zeros(count, dtype=torch.long)}
    fields |= {"pred_masks": pixels} if masks else {}
    return options, Instances((4, 2 * count), pred_boxes=Boxes(torch.tensor(boxes)), **fields)


def scores_of(config, options, found):
    cfg = load_config(config, options)
    evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0])
    return score_outputs(evaluation, [{"instances": found}])


@pytest.mark.parametrize("limit, expected", [(100, 100 * 64 / 101), (2000, 100)])
def test_detections_are_scored_up_to_the_configs_limit(tmp_path, limit, expected):
    options, found = row_of_objects(tmp_path, 158, masks=True)
    options += ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 1, "TEST.DETECTIONS_PER_IMAGE", limit]
    metrics = scores_of("coco/instance/swin_large", options, found)
    name = "mask AP" if limit == 100 else "mask AP@2000"  # the plain name is COCO's, with 100
    assert headline_scores(metrics)[name] == pytest.approx(expected)
    assert name in [metric.name for metric in task_metrics(["instance"], most=limit)]


def test_boxes_alone_serve_a_detector_but_no_model_of_masks(tmp_path):
    options, found = row_of_objects(tmp_path, 4, masks=False)
    metrics = scores_of("coco/owl/vit_base", options, found)
    assert list(metrics) == ["bbox"] and metrics["bbox"]["AP"] == 100
    with pytest.raises(InputError, match="has no segmentation"):
        scores_of("coco/sam/vit_base", options, found)


def test_each_prompt_is_held_against_its_own_object(tmp_path):
    options, found = row_of_objects(tmp_path, 4, masks=True)
    found.pred_masks = found.pred_masks[[1, 0, 2, 3]]
    found.pred_masks[2, :1] = False
    metrics = scores_of("coco/sam/vit_base", options, found)
    assert metrics["prompted"]["mIoU"] == pytest.approx(100 * (0 + 0 + 0.75 + 1) / 4)
    assert metrics["segm"]["AP50"] == 100 and "bbox" not in metrics


def test_pq_is_the_product_of_its_parts_in_each_class():
    matched, extra, missed = (0, 80, 1), (0, 0, 0.5), (1, 0, 0.5)
    rows = torch.tensor([matched, matched, extra, missed], dtype=torch.float64)
    figures = pq_summary([tuple(rows[:1].T), tuple(rows[1:].T)], things=[0])
    assert [figures[f"{name}_th"] for name in ("PQ", "SQ", "RQ")] == [64, 80, 80]
    assert [figures[name] for name in ("PQ", "SQ", "RQ", "PQ_st")] == [32, 40, 40, 0]


def test_a_class_that_is_only_predicted_has_no_iou():
    """The figures are those of SemSegEvaluator in Detectron2's main branch."""
    random = np.random.RandomState(0)
    truth = random.randint(-1, 3, (2, 9, 9))
    predicted = np.where(
        random.rand(2, 9, 9) < 0.6, truth.clip(0), random.randint(5, size=(2, 9, 9))
    )
    tallies = [
        match_pixels(*map(torch.tensor, pair)) for pair in zip(predicted, truth, strict=True)
    ]
    figures, by_class = iou_summary(tallies)
    assert figures == pytest.approx(
        {"mIoU": 58.3546, "fwIoU": 58.2732, "mACC": 66.8573, "pACC": 66.1157}, abs=1e-4
    )
    assert np.isnan(by_class["IoU"][4])
    assert resampled_miou(tallies, torch.ones(1, 2)) == pytest.approx(figures["mIoU"])
