"""A dataset's labels and metrics, for the tasks that a config predicts."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.utils import comm

from token_adapter.d2.data.coco_json import Record, id_order
from token_adapter.d2.data.datasets import check_files, load_records, require_masks
from token_adapter.d2.data.lvis import is_federated
from token_adapter.d2.evaluation.labels import read_labels
from token_adapter.d2.evaluation.scores import SCORES, score_of, summarise, task_metrics
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.labels import in_model_order
from token_adapter.d2.modeling.meta_arch import OBJECT_TASKS, predicted_tasks
from token_adapter.d2.modeling.result import Result
from token_adapter.errors import InputError
from token_adapter.metrics.ap import MOST_PER_CLASS
from token_adapter.metrics.metric import Metric, Tally

logger = logging.getLogger(__name__)


class Evaluator:
    """One dataset, checked against the config before any model is loaded.

    The labels in `records` are numbered as the model's `classes`, to which they were matched.
    `tasks` are those that have labels. A set without any serves only a run that `saves` results.
    """

    def __init__(self, cfg: CfgNode, dataset: str, saves: bool = False) -> None:
        self.cfg, self.dataset, self.model_classes = cfg, dataset, model_classes(cfg)
        predicted = predicted_tasks(cfg)
        wants_objects = any(task in OBJECT_TASKS for task in predicted)
        records = load_records(dataset, cfg.TEST.MAX_IMAGES, instances=wants_objects)
        self.tasks = [task for task in predicted if _has_labels(records, task)]
        can_save = saves and {*predicted} - {"semantic", "prompted"}
        if not (self.tasks or (can_save and _is_unlabelled(records))):
            raise InputError(f"the dataset {dataset} has no labels for what this model predicts")
        self.records, self.classes = in_model_order(cfg, self.model_classes, dataset, records)
        if not self.tasks:
            logger.warning("%s has no labels: predictions are only saved", dataset)
            self._add_stuff_classes()
        if comm.is_main_process():
            check_files(self.records, dataset)
        if {"instance", "prompted"} & {*self.tasks}:
            require_masks(self.records, dataset)

    def _add_stuff_classes(self) -> None:
        """A set such as COCO's test-dev lists only things, so stuff keeps the model's ids."""
        if not MetadataCatalog.get(self.dataset).get("stuff_classes"):
            taken = {category["id"] for category in self.classes}
            for index, category in enumerate(self.model_classes.categories):
                if not category["isthing"] and category["id"] not in taken:
                    self.classes[index] = category

    def labels(self, record: Record) -> Result:
        return read_labels(record, self.tasks)

    def metrics(self, threshold: float = 0.0) -> list[Metric]:
        """Return the scores that take `labels`. `threshold` is for where they ignore them."""
        unlisted = [index for index, category in enumerate(self.classes) if category["id"] is None]
        most = max(MOST_PER_CLASS, self.cfg.TEST.DETECTIONS_PER_IMAGE)
        if "prompted" in self.tasks:  # every object is a prompt
            most = max(most, *(len(record["annotations"]) for record in self.records))
        if is_federated(self.records):  # LVIS caps each image's detections, not each class's
            most = MOST_PER_CLASS
        return task_metrics(self.tasks, threshold, unlisted, most)

    def by_image_id(self) -> list[int]:
        """Return the records' indices in the order that equal scores rank, as in pycocotools."""
        ids = [id_order(record.get("image_id", 0)) for record in self.records]
        return sorted(range(len(ids)), key=ids.__getitem__)

    def summary(self, tallies: Mapping[str, Sequence[Tally]]) -> dict[str, Any]:
        """Turn each metric's tallies, in the order of `by_image_id`, into Detectron2's figures."""
        figures = {
            SCORES[score_of(name)][0]: summarise(name, by_image, self.classes)
            for name, by_image in tallies.items()
        }
        logger.info("Scores on %s: %s", self.dataset, figures)
        return figures


def _has_labels(records: Sequence[Record], task: str) -> bool:
    if task in OBJECT_TASKS:
        return any(record.get("annotations") for record in records)
    keys = {"pan_seg_file_name"} | ({"sem_seg_file_name"} if task == "semantic" else set())
    return any(keys & record.keys() for record in records)


def _is_unlabelled(records: Sequence[Record]) -> bool:
    return not (_has_labels(records, "instance") or _has_labels(records, "semantic"))
