"""The evaluators, fed the ground truth and a known perturbation of it."""

import json

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_coco_panoptic
from detectron2.data.datasets.builtin_meta import _get_builtin_metadata
from detectron2.structures import Boxes, Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from token_adapter.d2.data.datasets import load_records
from token_adapter.d2.evaluation.evaluators import (
    InstanceEvaluator,
    PanopticEvaluator,
    SemanticEvaluator,
)
from token_adapter.label_images import read_segment_ids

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


def score(evaluator, records, outputs):
    evaluator.reset()
    evaluator.process(records, outputs)
    return evaluator.evaluate()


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
    truth, outputs, direct = COCO(metadata.json_file), [], {"bbox": [], "segm": []}
    for record in records:
        labels = [a for a in truth.imgToAnns[record["image_id"]] if not a["iscrowd"]]
        size = tuple(truth.imgs[record["image_id"]][key] for key in ("height", "width"))
        masks = np.array([np.roll(truth.annToMask(a), shift, axis=1) for a in labels], dtype=bool)
        boxes = torch.tensor([a["bbox"] for a in labels]).view(-1, 4) + torch.tensor(
            [shift, 0, 0, 0.0]
        )
        scores = torch.rand(len(labels))
        classes = [metadata.thing_dataset_id_to_contiguous_id[a["category_id"]] for a in labels]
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

    metrics = score(InstanceEvaluator(dataset), records, outputs)
    for task, results in direct.items():
        scorer = COCOeval(truth, truth.loadRes(results), task)
        scorer.params.imgIds = [record["image_id"] for record in records]
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        assert metrics[task]["AP"] == pytest.approx(100 * scorer.stats[0])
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
    metrics = score(PanopticEvaluator(dataset), records, outputs)["panoptic_seg"]
    assert (metrics["PQ"], metrics["PQ_th"], metrics["PQ_st"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dataset", ["tiny_scenes", "real_panoptic"], indirect=True)
@pytest.mark.parametrize("shift", [0, 3])
def test_miou_equals_a_loop(dataset, shift):
    records, classes = load_records(dataset, 3), len(MetadataCatalog.get(dataset).stuff_classes)
    maps = [class_map(record, shift, void=0) for record in records]
    outputs = [{"sem_seg": (one == torch.arange(classes)[:, None, None]).float()} for one in maps]
    miou = score(SemanticEvaluator(dataset, records), records, outputs)["sem_seg"]["mIoU"]

    truth = torch.cat([class_map(record, 0, void=-1).flatten() for record in records])
    predicted, truth = torch.cat([one.flatten() for one in maps])[truth >= 0], truth[truth >= 0]
    ious = [
        float(((truth == k) & (predicted == k)).sum() / ((truth == k) | (predicted == k)).sum())
        for k in {*truth.unique().tolist(), *predicted.unique().tolist()}
    ]
    assert miou == pytest.approx(100 * np.mean(ious))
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
