"""LVIS files are scored by LVIS's rules, as hotcoco and the lvis package have them."""

import json

import hotcoco
import numpy as np
import pytest
import torch
from detectron2.data.datasets.lvis import register_lvis_instances
from detectron2.structures import Boxes, Instances
from PIL import Image

from tests.support.helpers import score_outputs
from token_adapter.d2 import load_config
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.evaluation.scores import headline_scores
from token_adapter.io.writing import Outputs

SIDE, NAMES = 128, [f"kind_{index}" for index in range(9)]


def boxes(rng, count):
    sides = rng.choice([10, 40, 100], (count, 1)) + rng.randint(0, 12, (count, 2))
    return np.hstack([rng.randint(0, SIDE - sides + 1), sides])


def write_case(folder):
    """Return each image's output, by a model whose classes are in the reverse order."""
    rng, images, annotations, outputs = np.random.RandomState(0), [], [], []
    (folder / "val2017").mkdir()
    for image in range(1, 9):
        Image.new("RGB", (SIDE, SIDE)).save(folder / f"val2017/{image}.jpg")
        kinds = rng.permutation(9) + 1
        truth, classes = boxes(rng, 6), np.tile(kinds[:3], 2)
        images.append(
            {"id": image, "height": SIDE, "width": SIDE, "coco_url": f"coco/val2017/{image}.jpg"}
            | {"neg_category_ids": kinds[3:6].tolist()}
            | {"not_exhaustive_category_ids": kinds[:1].tolist()}
        )
        for (x, y, w, h), kind in zip(truth.tolist(), classes.tolist(), strict=True):
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image, "category_id": kind, "area": w * h}
                | {"bbox": [x, y, w, h], "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
            )
        wrong = 400 if image == 1 else 20  # more than count in one image
        found = np.vstack([truth + rng.randint(0, 3, truth.shape), boxes(rng, wrong)])
        corners = np.hstack([found[:, :2], found[:, :2] + found[:, 2:]]).clip(0, SIDE)
        masks = torch.zeros(len(found), SIDE, SIDE, dtype=torch.bool)
        for mask, (left, top, right, bottom) in zip(masks, corners, strict=True):
            mask[top:bottom, left:right] = True
        instances = Instances(
            (SIDE, SIDE),
            pred_boxes=Boxes(torch.tensor(corners)),
            pred_masks=masks,
            pred_classes=9 - torch.tensor([*classes, *rng.choice(kinds[1:7], wrong)]),
            scores=torch.tensor(rng.rand(len(found)), dtype=torch.float32),
        )
        instances.pred_classes[-5:] = 9 - kinds[0]
        outputs.append({"instances": instances})
    annotations[3]["bbox"] = [0, 0, 4, 4]  # away from its mask
    categories = [
        {"id": index + 1, "name": name, "frequency": "rcf"[index % 3]}
        for index, name in enumerate(NAMES)
    ]
    contents = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "lvis.json").write_text(json.dumps(contents))
    return outputs


@pytest.mark.parametrize("way", ["the folder above", "the photos' folder", "Detectron2"])
def test_scores_equal_hotcocos(tmp_path, way):
    outputs, labels = write_case(tmp_path), tmp_path / "lvis.json"
    images = tmp_path / "val2017" if way == "the photos' folder" else tmp_path
    options = ["DATASETS.TEST_FILES.IMAGES", images, "DATASETS.TEST_FILES.INSTANCES", labels]
    if way == "Detectron2":
        register_lvis_instances("own_lvis", {"thing_classes": NAMES}, str(labels), f"{images}/")
        options = ["DATASETS.TEST", ["own_lvis"]]
    options += ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 9, "MODEL.CLASSES", NAMES[::-1]]
    cfg = load_config("coco/instance/swin_large", options)
    ours = score_outputs(Evaluation(cfg, cfg.DATASETS.TEST[0], Outputs(tmp_path / "out")), outputs)
    assert cfg.TEST.DETECTIONS_PER_IMAGE == 300

    truth, saved = hotcoco.LVIS(str(labels)), next(tmp_path.rglob("coco_instances_results.json"))
    for task in ("bbox", "segm"):
        found = json.loads(saved.read_text())
        for one in found:  # which of the two it has decides a detection's area
            del one["bbox" if task == "segm" else "segmentation"]
        reference = hotcoco.LVISEval(truth, hotcoco.LVISResults(truth, found), task)
        reference.run()
        expected = {k: 100 * v for k, v in reference.get_results().items() if k.startswith("AP")}
        assert len(expected) == 9 and min(expected.values()) > 0
        assert {name: ours[task][name] for name in expected} == pytest.approx(expected, abs=1e-3)


def with_empty_detections(outputs):
    for output in outputs:
        instances = output["instances"]
        instances.pred_boxes.tensor[6:12, 2] = instances.pred_boxes.tensor[6:12, 0]
        instances.pred_masks[9:15] = False
    return outputs


def test_detections_without_area_are_dropped_as_by_the_lvis_package(tmp_path):
    """The figures are those of lvis 0.5.3, which does not run on numpy 2 unpatched."""
    outputs = with_empty_detections(write_case(tmp_path))
    options = ["DATASETS.TEST_FILES.IMAGES", tmp_path, "MODEL.CLASSES", NAMES[::-1]]
    options += ["DATASETS.TEST_FILES.INSTANCES", tmp_path / "lvis.json"]
    cfg = load_config("coco/instance/swin_large", [*options, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 9])
    ours = score_outputs(Evaluation(cfg, cfg.DATASETS.TEST[0], Outputs(tmp_path / "out")), outputs)
    figures = [ours[task][name] for task in ("bbox", "segm") for name in ("AP", "APs", "APr")]
    assert figures == pytest.approx([33.859, 22.378, 44.629, 34.609, 21.155, 43.947], abs=1e-3)
    assert headline_scores(ours).keys() == {"box AP", "mask AP"}  # 300 is LVIS's own cap
