"""Running a model over a dataset: metrics, and time by part of the model."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import Labelled, in_model_order, with_known_classes
from token_adapter.d2.data.coco_json import Record, id_order
from token_adapter.d2.data.datasets import (
    check_files,
    load_records,
    read_record_photo,
    require_masks,
)
from token_adapter.d2.data.lvis import is_federated
from token_adapter.d2.engine.loop import (
    Finished,
    Runner,
    batch_size,
    by_shape,
    dataset_input,
    record_size,
)
from token_adapter.d2.evaluation.annotations import Annotations, annotations_of, read_labels
from token_adapter.d2.evaluation.result_files import (
    INSTANCE_RESULTS,
    PANOPTIC_RESULTS,
    instance_ids,
    instance_results,
    panoptic_result,
    upload_names,
    write_instance_results,
    write_panoptic_results,
    write_upload,
)
from token_adapter.d2.evaluation.scores import SCORES, summarise, task_metrics
from token_adapter.d2.modeling.build import config_digest
from token_adapter.d2.modeling.classes import configured_classes
from token_adapter.d2.modeling.inputs import InputMaker
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.errors import InputError
from token_adapter.io.digest import digest
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.io.threads import ahead
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timer import mean_by_part, warm_up_passes
from token_adapter.metrics.ap import MOST_FEDERATED, MOST_PER_CLASS
from token_adapter.metrics.metric import Metric, Tally, tallies_from_json, tallies_to_json
from token_adapter.ops.graphs import building_seconds
from token_adapter.setting import Setting

logger = logging.getLogger(__name__)

_OBJECT_TASKS = {"instance", "detection", "prompted"}
_FILES = dict.fromkeys(_OBJECT_TASKS, INSTANCE_RESULTS) | {"panoptic": PANOPTIC_RESULTS}


class Evaluation:
    """One dataset, checked against the config before any model is loaded.

    The labels in `records` are numbered as the model's `classes`, to which they were matched.
    """

    def __init__(self, cfg: CfgNode, dataset: str, outputs: Outputs | None = None) -> None:
        """With `outputs`, predictions are saved below them, and an interrupted run can resume."""
        self.cfg, self.dataset, self.outputs = cfg, dataset, outputs
        self.batch_size = batch_size(cfg)
        self.folder = Path("inference", dataset.replace("/", "%2F"))
        known, predicted = with_known_classes(cfg), predicted_tasks(cfg)
        wants_objects = bool(_OBJECT_TASKS.intersection(predicted))
        records = load_records(dataset, cfg.TEST.MAX_IMAGES, instances=wants_objects)
        self.tasks = [task for task in predicted if any(_has_labels(r, task) for r in records)]
        if self.tasks:
            labelled, saved = in_model_order(known, dataset, records), self.tasks
        else:
            labelled, saved = self._without_labels(known, records)
        self.records, self.classes, self.ignore = labelled
        if comm.is_main_process():  # on copies, so that all processes have the same records
            check_files([dict(record) for record in self.records], dataset, self.ignore)
        if {"instance", "prompted"} & {*self.tasks}:
            require_masks(self.records, dataset)
        is_cut_short = (
            cfg.TEST.DETECTIONS_PER_IMAGE < MOST_FEDERATED and "prompted" not in predicted
        )
        if is_cut_short and is_federated(self.records):
            logger.warning(
                "%s is scored by LVIS's rules. To compare with published scores, set "
                "TEST.DETECTIONS_PER_IMAGE %d",
                *(dataset, MOST_FEDERATED),
            )
        self.files = {_FILES[task] for task in saved if outputs and task in _FILES}
        self._ids = instance_ids(dataset, self.classes) if INSTANCE_RESULTS in self.files else {}
        self._log = ResumeLog()
        self._uploads = upload_names(dataset, self.files)
        if outputs and comm.is_main_process():
            outputs.check(*(self.folder / name for name in (*self.files, *self._uploads.values())))

    def _without_labels(self, cfg: CfgNode, records: list[Record]) -> tuple[Labelled, list[str]]:
        """A set such as COCO's test-dev gets predictions in its test server's format."""
        tasks = [t for t in predicted_tasks(cfg) if t in ("instance", "detection", "panoptic")]
        has_others = any(_has_labels(r, task) for r in records for task in ("instance", "semantic"))
        if has_others or not (tasks and self.outputs):
            raise InputError(
                f"the dataset {self.dataset} has no labels for what this model predicts"
            )
        logger.warning("%s has no labels: predictions are only saved", self.dataset)
        labelled = in_model_order(cfg, self.dataset, records)
        if not MetadataCatalog.get(self.dataset).get("stuff_classes"):
            taken = {category["id"] for category in labelled.classes}
            for index, own in enumerate(configured_classes(cfg)):  # stuff keeps the model's ids
                if not own["isthing"] and own["id"] not in taken:
                    labelled.classes[index] = own
        return labelled, tasks

    def metrics(self, threshold: float = 0.0) -> list[Metric]:
        """Return the scores that take `labels`. `threshold` is for where they ignore them."""
        unlisted = [index for index, one in enumerate(self.classes) if one["id"] is None]
        most = max(MOST_PER_CLASS, self.cfg.TEST.DETECTIONS_PER_IMAGE)
        if "prompted" in self.tasks:  # every object is a prompt
            most = max(most, *(len(record["annotations"]) for record in self.records))
        return task_metrics(self.tasks, threshold, unlisted, most)

    def labels(self, record: Record) -> Annotations:
        return read_labels(record, self.tasks, len(self.classes), self.ignore)

    def run(self, model: MetaArch) -> dict[str, Any]:
        """Return Detectron2's usual metrics, beside the settings and the timings.

        Only the main process gets the metrics. The work stays stored until `discard`.
        """
        log = self._log = ResumeLog()
        if self.outputs:
            path = self.outputs.folder / self.folder / "unfinished.jsonl"
            key = comm.all_gather(self.digest(model) if comm.is_main_process() else "")[0]
            log = self._log = ResumeLog(path, key, comm.get_rank())
        comm.synchronize()  # all have read the log before any adds to it
        if log:
            logger.warning("resuming %s after %d images", self.dataset, len(log))
        built_before, start, left = building_seconds(), perf_counter(), len(self.records) - len(log)
        self._infer(model, log)
        comm.synchronize()
        if not comm.is_main_process():
            return {}
        if comm.get_world_size() > 1:
            log.reload()
        if len(log) < len(self.records):
            raise InputError("the other machines' results are missing: they must share OUTPUT_DIR")
        results = self.conclude(log)
        wall = (perf_counter() - start) / left if left else math.nan
        results["seconds_per_image"]["wall"] = wall
        return {
            "dataset": self.dataset,
            "images": len(self.records),
            **results,
            "images_per_second": 1 / wall,
            "settings": describe_settings(self.cfg),
            "seconds_building": building_seconds() - built_before,
            "environment": describe_environment(self.cfg.MODEL.DEVICE),
        }

    def _infer(self, model: MetaArch, log: ResumeLog) -> None:
        """Run this process's share of the images that `log`, by their places, still lacks.

        Loading, the model and scoring overlap, and each is only a few images ahead of the next.
        """
        left = [at for at in by_shape([*map(record_size, self.records)]) if str(at) not in log]
        own = left[comm.get_rank() :: comm.get_world_size()]
        prepare = getattr(model, "prepare", None) or InputMaker(self.cfg)
        runner, metrics, counted = Runner(self.batch_size), self.metrics(), count()
        # On a CPU, more threads would only take cores from the model.
        threads = min(
            self.cfg.DATALOADER.NUM_WORKERS, 1 if model.device.type == "cpu" else math.inf
        )

        def load(place: int) -> Record:
            item = dataset_input(prepare, record := self.records[place], read_record_photo(record))
            if model.device.type == "cuda":  # copying it then blocks no one
                with torch.cuda.device(model.device):
                    item["image"] = item["image"].pin_memory()
            return item

        def score(job: tuple[int, Finished[Annotations]]) -> None:
            start, (place, done) = perf_counter(), job
            entry = self.entry(self.records[place], done.output, metrics)
            done.seconds["scoring"] += perf_counter() - start
            is_warm = next(counted) >= warm_up_passes(len(own))
            entry |= {"seconds": done.seconds if is_warm else None, "in_fp32": done.overflowed}
            with writing:
                log.add(str(place), entry)

        most, writing = 2 * self.batch_size, Lock()
        with ExitStack() as stack, inference_context(model):
            items = stack.enter_context(closing(ahead(load, own, threads, most)))
            outputs = stack.enter_context(closing(runner.stream(model, items, annotations_of)))
            jobs = zip(own, outputs, strict=True)
            scored = stack.enter_context(closing(ahead(score, jobs, threads, most)))
            shown = progress(
                own, self.dataset, unit="image", leave=False, disable=comm.get_rank() > 0
            )
            for _ in zip(shown, scored, strict=True):
                pass

    def entry(self, record: Record, found: Annotations, metrics: Sequence[Metric]) -> Record:
        """Return all that is kept of one image: its tallies, and its part of each result file."""
        truth = self.labels(record)
        entry: Record = {
            "tallies": tallies_to_json({m.name: m.match(found, truth) for m in metrics})
        }
        if found.objects and INSTANCE_RESULTS in self.files:
            entry[INSTANCE_RESULTS] = instance_results(found.objects, record["image_id"], self._ids)
        if found.segments and PANOPTIC_RESULTS in self.files:
            entry[PANOPTIC_RESULTS] = panoptic_result(found.segments, self.classes)
        return entry

    def conclude(self, entries: Mapping[str, Record]) -> dict[str, Any]:
        """Write the result files of the `entries`, by place, and return their scores and times."""
        places = self.by_image_id()
        for name in self.files:
            assert self.outputs is not None
            parts = (entries[str(place)][name] for place in places)
            with self.outputs.writing(self.folder / name) as scratch:
                if name == INSTANCE_RESULTS:
                    write_instance_results(scratch, parts)
                else:
                    write_panoptic_results(scratch, [self.records[at] for at in places], parts)
            if name in self._uploads:
                with self.outputs.writing(self.folder / self._uploads[name]) as scratch:
                    write_upload(
                        scratch, self.outputs.folder / self.folder / name, self._uploads[name]
                    )
        tallies, passes, in_fp32 = defaultdict[str, list[Tally]](list), [], 0
        for entry in (entries[str(place)] for place in places):
            passes.append(entry.get("seconds"))
            in_fp32 += entry.get("in_fp32", False)
            for name, tally in tallies_from_json(entry["tallies"]).items():
                tallies[name].append(tally)
        seconds = mean_by_part([*filter(None, passes)])
        return self.summary(tallies) | {"seconds_per_image": seconds, "fp16_overflows": in_fp32}

    def by_image_id(self) -> list[int]:
        """Return the records' places in the order in which equal scores rank, as in pycocotools."""
        ids = [id_order(record.get("image_id", 0)) for record in self.records]
        return sorted(range(len(ids)), key=ids.__getitem__)

    def summary(self, tallies: Mapping[str, Sequence[Tally]]) -> dict[str, Any]:
        figures = {SCORES[n][0]: summarise(n, own, self.classes) for n, own in tallies.items()}
        logger.info("Scores on %s: %s", self.dataset, figures)
        return figures

    def discard(self) -> None:
        self._log.discard()

    def digest(self, model: MetaArch) -> str:
        """Hash what the results depend on: the model, the images and the labels, by content."""
        classes = configured_classes(with_known_classes(self.cfg)), self.classes, self._ids
        cfg = with_overrides(self.cfg, {"TEST.IMS_PER_BATCH": 0})  # which changes no result
        return digest(config_digest(cfg, model), sorted(self.files), classes, self.records)


def _has_labels(record: Record, task: str) -> bool:
    if task in _OBJECT_TASKS:
        return bool(record.get("annotations"))
    return "pan_seg_file_name" in record or (task == "semantic" and "sem_seg_file_name" in record)


def describe_settings(cfg: CfgNode) -> dict[str, Any]:
    return {
        "reduction": cfg.MODEL.ONNX.SETTING or Setting.from_config(cfg).reduction,
        "TOKEN_ADAPTER": dict(cfg.MODEL.TOKEN_ADAPTER),
        "PRECISION": cfg.MODEL.PRECISION,
        "IMS_PER_BATCH": batch_size(cfg),
        "WEIGHTS": cfg.MODEL.WEIGHTS,
        "MIN_SIZE_TEST": cfg.INPUT.MIN_SIZE_TEST,
        "MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TEST,
    }


def expected_results(cfg: CfgNode) -> list[tuple[str, str, float, float]]:
    try:
        return [
            (str(task), str(metric), float(value), float(tolerance))
            for task, metric, value, tolerance in cfg.TEST.EXPECTED_RESULTS
        ]
    except (TypeError, ValueError) as error:
        raise InputError("TEST.EXPECTED_RESULTS must look like [[segm, AP, 52.1, 0.2]]") from error


def require_expected(cfg: CfgNode, results: Mapping[str, Any]) -> None:
    for task, metric, value, tolerance in expected_results(cfg):
        found = results[task].get(metric, math.nan) if type(results.get(task)) is dict else math.nan
        if not abs(found - value) <= tolerance:
            raise InputError(
                f"{task} {metric} is {found:.2f}, but TEST.EXPECTED_RESULTS says "
                f"{value:g} within {tolerance:g}"
            )
