"""Running a model over a dataset: metrics, and time by part of the model."""

from __future__ import annotations

import json
import logging
import shutil
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from tqdm import tqdm

from token_adapter.compiling import building_seconds
from token_adapter.d2.config.loading import predicted_tasks
from token_adapter.d2.data.classes import Labelled, in_model_order, with_known_classes
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import (
    FILE_KEYS,
    batches_of,
    build_test_loader,
    check_files,
    load_records,
)
from token_adapter.d2.evaluation.evaluators import (
    InstanceEvaluator,
    PanopticEvaluator,
    PromptedEvaluator,
    SemanticEvaluator,
)
from token_adapter.d2.evaluation.journal import Journal
from token_adapter.d2.fingerprints import fingerprint, model_fingerprint
from token_adapter.d2.finite import FiniteWatch
from token_adapter.errors import InputError
from token_adapter.files import write_json
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timing import PartTimer, after_warm_up, mean_by_part
from token_adapter.modeling.classes import configured_classes
from token_adapter.modeling.hook import describe_reduction
from token_adapter.modeling.meta_arch import MetaArch

logger = logging.getLogger(__name__)

COCO_DETECTIONS = 100  # of one class in one image
_OBJECT_TASKS = {"instance", "detection", "prompted"}


class Evaluation:
    """One dataset, checked against the config before any model is loaded.

    The labels in `records` are numbered as the model's `classes`, to which they were matched.
    """

    def __init__(self, cfg: CfgNode, dataset: str, folder: Path | None = None) -> None:
        """With a `folder`, predictions are saved there and an interrupted run can resume."""
        self.cfg, self.dataset, self.folder = cfg, dataset, folder
        known, predicted = with_known_classes(cfg), predicted_tasks(cfg)
        wants_objects = bool(_OBJECT_TASKS.intersection(predicted))
        records = load_records(dataset, cfg.TEST.MAX_IMAGES, instances=wants_objects)
        self.tasks = [task for task in predicted if any(_has_labels(r, task) for r in records)]
        if self.tasks:
            labelled, tasks = in_model_order(known, dataset, records), self.tasks
        else:
            labelled, tasks = self._without_labels(known, records)
        self.records, self.classes, self.ignore = labelled
        check_files(self.records, dataset, self.ignore)
        self.evaluators: list[Any] = [self._evaluator(task, labelled) for task in tasks]
        self._kept: list[Path] = []

    def _without_labels(self, cfg: CfgNode, records: list[Record]) -> tuple[Labelled, list[str]]:
        """A set such as COCO's test-dev gets predictions in its test server's format."""
        tasks = [t for t in predicted_tasks(cfg) if t in ("instance", "detection", "panoptic")]
        has_others = any(_has_labels(r, task) for r in records for task in ("instance", "semantic"))
        if has_others or not (tasks and self.folder):
            raise InputError(
                f"the dataset {self.dataset} has no labels for what this model predicts"
            )
        logger.warning(
            "%s has no labels: predictions are only saved, in %s", self.dataset, self.folder
        )
        labelled = in_model_order(cfg, self.dataset, records)
        if not MetadataCatalog.get(self.dataset).get("stuff_classes"):
            taken = {category["id"] for category in labelled.classes}
            for index, own in enumerate(configured_classes(cfg)):  # stuff keeps the model's ids
                if not own["isthing"] and own["id"] not in taken:
                    labelled.classes[index] = own
        return labelled, tasks

    def _evaluator(self, task: str, labelled: Labelled) -> Any:
        if task == "panoptic":
            return PanopticEvaluator(self.dataset, self.folder, labelled=labelled)
        if task == "semantic":
            return SemanticEvaluator(self.dataset, self.records, labelled=labelled)
        limit = max(COCO_DETECTIONS, self.cfg.TEST.DETECTIONS_PER_IMAGE)
        if task == "prompted":  # every object is a prompt
            limit = max(limit, *(len(record["annotations"]) for record in self.records))
        scored = {"instance": ("bbox", "segm"), "detection": ("bbox",), "prompted": ("segm",)}[task]
        kind = PromptedEvaluator if task == "prompted" else InstanceEvaluator
        return kind(self.dataset, self.folder, labelled=labelled, tasks=scored, limit=limit)

    def run(self, model: MetaArch, *, keep_journal: bool = False) -> dict[str, Any]:
        """Return Detectron2's usual metrics, beside the settings and the timings.

        With `keep_journal`, the work stays stored until `discard_journal`.
        """
        is_main = comm.is_main_process()
        unfinished = self.folder and self.folder / f"unfinished-{self.fingerprint(model)}"
        journal = Journal(self.evaluators, unfinished, restores=is_main)
        comm.synchronize()  # all have read the journal before any adds to it
        if journal.earlier:
            logger.warning("resuming %s after %d images", self.dataset, len(journal.earlier))
        built_before = building_seconds()
        passes = list(chain.from_iterable(comm.all_gather(self._infer(model, journal))))
        if unfinished and is_main:
            self._kept.append(unfinished)
            if passes:
                write_json(unfinished / "passes.json", passes)
            elif (unfinished / "passes.json").exists():
                passes = json.loads((unfinished / "passes.json").read_bytes())
        metrics = journal.evaluate()
        if is_main and not keep_journal:
            journal.discard()
        return {
            **metrics,
            "dataset": self.dataset,
            "images": len(self.records),
            "settings": describe_settings(self.cfg),
            "seconds_per_image": mean_by_part(passes),
            "seconds_building": building_seconds() - built_before,
            "environment": describe_environment(self.cfg.MODEL.DEVICE),
        }

    def _infer(self, model: MetaArch, journal: Journal) -> list[dict[str, float]]:
        """Run this process's share of what is left, and return the times of its passes."""
        numbered = [{**record, "position": i} for i, record in enumerate(self.records)]
        left = [record for record in numbered if record["position"] not in journal.earlier]
        loader = build_test_loader(self.cfg, left[comm.get_rank() :: comm.get_world_size()])
        quiet, watch = not comm.is_main_process(), FiniteWatch(model, self.cfg.MODEL.PRECISION)
        journal.reset()
        with inference_context(model), torch.no_grad(), PartTimer(model) as timer, watch:
            progress = tqdm(loader, self.dataset, unit="image", leave=False, disable=quiet)
            for inputs in batches_of(progress):
                outputs = model(inputs)
                watch.check(inputs[0]["file_name"], outputs)
                journal.process(inputs, outputs)
        return after_warm_up(timer.passes)

    def discard_journal(self) -> None:
        for folder in filter(Path.exists, self._kept):
            shutil.rmtree(folder)

    def fingerprint(self, model: MetaArch) -> str:
        """Hash what the results depend on: the model, the images and the labels, by content."""
        files = [Path(record[key]) for record in self.records for key in FILE_KEYS if key in record]
        metadata = MetadataCatalog.get(self.dataset)
        listings = [Path(p) for p in map(metadata.get, ("json_file", "panoptic_json")) if p]
        return fingerprint(
            model_fingerprint(self.cfg, model),
            [type(evaluator).__name__ for evaluator in self.evaluators],
            configured_classes(with_known_classes(self.cfg)),
            repr((self.classes, self.records)),
            files + [path for path in listings if path.is_file()],
        )


def _has_labels(record: Record, task: str) -> bool:
    if task in _OBJECT_TASKS:
        return bool(record.get("annotations"))
    return "pan_seg_file_name" in record or (task == "semantic" and "sem_seg_file_name" in record)


def describe_settings(cfg: CfgNode) -> dict[str, Any]:
    return {
        "reduction": describe_reduction(cfg),
        "TOKEN_ADAPTER": dict(cfg.MODEL.TOKEN_ADAPTER),
        "PRECISION": cfg.MODEL.PRECISION,
        "WEIGHTS": cfg.MODEL.WEIGHTS,
        "MIN_SIZE_TEST": cfg.INPUT.MIN_SIZE_TEST,
        "MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TEST,
    }
