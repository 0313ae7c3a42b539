"""A network that only waits, and a dataset like COCO's, to time all the rest of an evaluation."""

from __future__ import annotations

import time
from itertools import cycle
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle
from torch import nn

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import Classes
from token_adapter.d2.data.coco_format import CocoFiles, register_coco_format
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.own_data import scene_files
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.modeling.classes import untrained_classes
from token_adapter.d2.modeling.hook import with_setting
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.d2.modeling.result import Pending, Result
from token_adapter.errors import InputError
from token_adapter.io.photos import PACKAGED_PHOTOS, segment_id_image
from token_adapter.io.writing import Outputs, json_text
from token_adapter.metrics.pq import Segments
from token_adapter.ops.transfer import pack_bits
from token_adapter.ops.windows import Size
from token_adapter.setting import Setting

NETWORK_SECONDS, MASKS, THINGS, STUFF = 0.02, 100, 7, 4  # for each image
SIZES = [
    (480, 640),
    (427, 640),
    (640, 480),
    (480, 640),
    (640, 427),
    (375, 500),
    (612, 612),
    (426, 640),
]
DATASET = "token_adapter_stand_in"


def evaluate_stand_in(cfg: CfgNode, images: int, folder: Path) -> Record:
    """Evaluate so many images, with files in the empty `folder`. Returns `results.json`."""
    tasks, classes = predicted_tasks(cfg), untrained_classes(cfg).categories
    if "instance" not in tasks:
        raise InputError("--scope evaluation is for a config that predicts instance masks")
    keys = {"MODEL.CALIBRATION": "", "MODEL.DEVICE": "cpu", "TEST.MAX_IMAGES": 0}
    cfg = with_overrides(with_setting(cfg, Setting(scale=cfg.INPUT.SCALE_TEST)), keys)
    random = np.random.RandomState(0)
    scenes = [_Scene(size, classes, tasks, random) for size in SIZES]
    _write_dataset(folder, scenes, images, classes, "panoptic" in tasks)
    model = _StandIn(cfg).eval()
    model.pendings = [scene.pending for scene in scenes]
    return Evaluation(cfg, DATASET, Outputs(folder / "output")).run(model)


class _Wait(nn.Module):
    def forward(self, images: int) -> None:
        time.sleep(images * NETWORK_SECONDS)


class _StandIn(MetaArch):
    runs_batches = is_asynchronous = True  # so that it takes a GPU's way through the loop
    pendings: list[Pending]

    def build(self, cfg: CfgNode) -> None:
        self.backbone, self.sem_seg_head = _Wait(), nn.Identity()
        self.size_divisibility = cfg.MODEL.MaskDINO.SIZE_DIVISIBILITY

    def launch(self, batch: list[Record], threshold: float | None) -> list[Pending]:
        self.backbone(len(batch))
        return [self.pendings[item["image_id"] % len(self.pendings)] for item in batch]

    def network(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("the stand-in is only for evaluation")

    feature_maps = network


class _Scene:
    """Labels, and an output like a model's: most of its instances are near a labelled one."""

    def __init__(
        self, size: Size, classes: Classes, tasks: list[str], random: np.random.RandomState
    ) -> None:
        self.size, things = (
            size,
            [index for index, category in enumerate(classes) if category["isthing"]],
        )
        stuff = [
            index for index, category in enumerate(classes) if not category["isthing"]
        ] or things
        # Radii run from small objects to a third of the photo, evenly in their logarithm.
        shapes = random.uniform((0.1, 0.1, np.log(10)), (0.9, 0.9, np.log(170)), (MASKS, 3))
        shapes[:, :2] *= size[::-1]
        shapes[-STUFF:, 2] = np.log(260)
        kinds = [*random.choice(things, MASKS - STUFF), *random.choice(stuff, STUFF)]
        labelled = [*range(MASKS - STUFF, MASKS), *range(THINGS)]
        self.labels = [(kinds[index], _outline(shapes[index], index, random)) for index in labelled]
        self.ids = self._painted([outline for _, outline in self.labels])
        near = [index % THINGS if index % 3 else index % (MASKS - STUFF) for index in range(MASKS)]
        masks = self._encoded([_outline(shapes[index], index, random) for index in near])
        boxes = torch.from_numpy(rle.toBbox(masks)).float()
        tensors = {
            "masks": pack_bits(
                torch.from_numpy(rle.decode(masks)).permute(2, 0, 1).bool()
            ).contiguous(),
            "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1),
            "scores": torch.from_numpy(random.rand(MASKS)).float(),
            "classes": torch.tensor([kinds[index] for index in near]),
        }
        ids = self._painted([_outline(shapes[index], index, random) for index in labelled])
        segments = Segments(
            torch.from_numpy(ids), {n: int(kinds[index]) for n, index in enumerate(labelled, 1)}
        )
        if "semantic" in tasks:
            tensors["labels"] = segments.class_map().clamp(min=0).short()

        def finish(tensors: dict[str, torch.Tensor]) -> Result:
            result = Result.from_tensors(tensors, size[1])
            return result._replace(segments=segments) if "panoptic" in tasks else result

        self.pending = Pending(tensors, finish)

    def _encoded(self, outlines: list[list[float]]) -> Any:
        return rle.frPyObjects(outlines, *self.size)

    def _painted(self, outlines: list[list[float]]) -> NDArray[np.int32]:
        masks = rle.decode(self._encoded(outlines))
        return np.ascontiguousarray((masks * np.arange(1, len(outlines) + 1)).max(axis=2), np.int32)


def _outline(shape: NDArray[Any], seed: int, random: np.random.RandomState) -> list[float]:
    """Return a ragged polygon, whose rough form follows from `seed`."""
    (x, y, size), angles = shape, np.linspace(0, 2 * np.pi, 60, endpoint=False)
    waves, phases = np.arange(2, 10)[:, None], np.random.RandomState(seed).rand(8, 1)
    form = (0.5 / waves * np.cos(waves * angles + 7 * phases)).sum(axis=0)
    radii = np.exp(size + form + random.normal(0, 0.04, len(angles)))
    return np.stack([x + radii * np.cos(angles), y + radii * np.sin(angles)], 1).ravel().tolist()


def _write_dataset(
    folder: Path, scenes: list[_Scene], count: int, classes: Classes, is_panoptic: bool
) -> None:
    """Each image has files of its own, which are links to those of a scene."""
    files = scene_files(folder)
    images, instances, panoptic = [], list[Record](), []
    for name in ("images", "panoptic"):
        (folder / name).mkdir()
    shapes, segments = [], []
    for index, (scene, photo) in enumerate(
        zip(scenes, cycle(sorted(PACKAGED_PHOTOS.glob("*.jpg"))))
    ):
        with Image.open(photo) as picture:
            picture.convert("RGB").resize(scene.size[::-1]).save(
                folder / f"{index}.jpg", quality=97
            )
        segment_id_image(scene.ids).save(folder / f"{index}.png")
        shapes.append(
            [_label(classes[kind], outline, scene.size) for kind, outline in scene.labels]
        )
        shown = [n for n in np.unique(scene.ids).tolist() if n]
        segments.append(
            [
                {"id": n, "category_id": shapes[-1][n - 1]["category_id"], "iscrowd": 0}
                for n in shown
            ]
        )
    for number in range(count):
        index = number % len(scenes)
        for name, suffix in (("images", "jpg"), ("panoptic", "png")):
            (folder / name / f"{number}.{suffix}").hardlink_to(folder / f"{index}.{suffix}")
        height, width = scenes[index].size
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "height": height, "width": width}
        )
        for shape in shapes[index][STUFF:]:
            instances.append(shape | {"id": len(instances) + 1, "image_id": number})
        image = {"image_id": number, "file_name": f"{number}.png"}
        panoptic.append(image | {"segments_info": segments[index]})
    things = [category for category in classes if category["isthing"]]
    for name, labels, kinds in (("instances", instances, things), ("panoptic", panoptic, classes)):
        contents = {"images": images, "annotations": labels, "categories": kinds}
        (folder / f"{name}.json").write_text(json_text(contents, indent=None))
    files = files if is_panoptic else CocoFiles(files.images, files.instances)
    register_coco_format(DATASET, files, classes)


def _label(category: Record, outline: list[float], size: Size) -> Record:
    points = np.clip(np.reshape(outline, (-1, 2)), 0, size[::-1]).round(2).ravel().tolist()
    (mask,) = rle.frPyObjects([points], *size)
    shape = {"bbox": rle.toBbox(mask).tolist(), "area": int(rle.area(mask)), "iscrowd": 0}
    return {"category_id": category["id"], "segmentation": [points], **shape}
