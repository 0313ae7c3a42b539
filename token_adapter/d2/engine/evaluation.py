"""Running a model over a dataset: metrics, and time by part of the model."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from token_adapter.d2.data.classes import Classes
from token_adapter.d2.data.coco_json import Record, id_order
from token_adapter.d2.data.datasets import (
    FILE_KEYS,
    check_files,
    load_records,
    read_record_photo,
    require_masks,
)
from token_adapter.d2.data.lvis import is_federated
from token_adapter.d2.engine.loop import InferenceLoop, Outcome, batch_size
from token_adapter.d2.engine.timing import timed_launch
from token_adapter.d2.evaluation import coco_writer
from token_adapter.d2.evaluation.labels import read_labels, record_size
from token_adapter.d2.evaluation.result_files import (
    INSTANCE_RESULTS,
    PANOPTIC_RESULTS,
    instance_ids,
    upload_names,
    write_instance_results,
    write_panoptic_results,
    write_upload,
)
from token_adapter.d2.evaluation.scores import SCORES, score_of, summarise, task_metrics
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.inputs import InputMaker
from token_adapter.d2.modeling.labels import in_model_order
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.d2.modeling.result import Result
from token_adapter.errors import Failure, InputError, SkippedFiles
from token_adapter.io.digest import digest
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog, resume_key
from token_adapter.io.threads import prefetch
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timer import mean_by_part, warm_up_passes
from token_adapter.metrics.ap import MOST_PER_CLASS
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
        self.model_classes, predicted = model_classes(cfg), predicted_tasks(cfg)
        wants_objects = bool(_OBJECT_TASKS.intersection(predicted))
        records = load_records(dataset, cfg.TEST.MAX_IMAGES, instances=wants_objects)
        self.tasks = [task for task in predicted if any(_has_labels(r, task) for r in records)]
        if self.tasks:
            labelled, saved = in_model_order(cfg, self.model_classes, dataset, records), self.tasks
        else:
            labelled, saved = self._without_labels(cfg, records)
        self.records, self.classes = labelled
        if comm.is_main_process():
            check_files(self.records, dataset)
        if {"instance", "prompted"} & {*self.tasks}:
            require_masks(self.records, dataset)
        self.files = {_FILES[task] for task in saved if outputs and task in _FILES}
        self._ids = instance_ids(dataset, self.classes) if INSTANCE_RESULTS in self.files else {}
        self._log = ResumeLog()
        self._uploads = upload_names(dataset, self.files)
        if outputs and comm.is_main_process():
            outputs.check(*(self.folder / name for name in (*self.files, *self._uploads.values())))

    def _without_labels(
        self, cfg: CfgNode, records: list[Record]
    ) -> tuple[tuple[list[Record], Classes], list[str]]:
        """A set such as COCO's test-dev gets predictions in its test server's format."""
        tasks = [t for t in predicted_tasks(cfg) if t in ("instance", "detection", "panoptic")]
        has_others = any(_has_labels(r, task) for r in records for task in ("instance", "semantic"))
        if has_others or not (tasks and self.outputs):
            raise InputError(
                f"the dataset {self.dataset} has no labels for what this model predicts"
            )
        logger.warning("%s has no labels: predictions are only saved", self.dataset)
        records, classes = in_model_order(cfg, self.model_classes, self.dataset, records)
        if not MetadataCatalog.get(self.dataset).get("stuff_classes"):
            taken = {category["id"] for category in classes}
            for index, category in enumerate(self.model_classes.categories):
                if not category["isthing"] and category["id"] not in taken:
                    classes[index] = category  # stuff keeps the model's ids
        return (records, classes), tasks

    def metrics(self, threshold: float = 0.0) -> list[Metric]:
        """Return the scores that take `labels`. `threshold` is for where they ignore them."""
        unlisted = [index for index, category in enumerate(self.classes) if category["id"] is None]
        most = max(MOST_PER_CLASS, self.cfg.TEST.DETECTIONS_PER_IMAGE)
        if "prompted" in self.tasks:  # every object is a prompt
            most = max(most, *(len(record["annotations"]) for record in self.records))
        if is_federated(self.records):  # LVIS caps each image's detections, not each class's
            most = MOST_PER_CLASS
        return task_metrics(self.tasks, threshold, unlisted, most)

    def labels(self, record: Record) -> Result:
        return read_labels(record, self.tasks)

    def run(
        self, model: MetaArch, observe: Callable[[int, Result], None] = lambda *_: None
    ) -> dict[str, Any]:
        """Return Detectron2's usual metrics, beside the settings and the timings.

        Only the main process gets the metrics. The work stays stored until `discard`. `observe`
        sees each new result, with its record's index.
        """
        log, keys = ResumeLog(), [str(index) for index in range(len(self.records))]
        if self.outputs:
            path = self.outputs.folder / self.folder / "unfinished.jsonl"
            run_key, keys = comm.all_gather(self.keys(model) if comm.is_main_process() else None)[0]
            log = ResumeLog(path, run_key, comm.get_rank())
        self._log = log
        comm.synchronize()  # all have read the log before any adds to it
        remaining = [index for index in by_shape(self.records) if keys[index] not in log]
        if done := len(keys) - len(remaining):
            logger.warning("resuming %s after %d images", self.dataset, done)
        built_before, start = building_seconds(), perf_counter()
        shard = remaining[comm.get_rank() :: comm.get_world_size()]
        skipped = self._infer(model, {index: keys[index] for index in shard}, observe)
        skipped.names.update(*comm.all_gather(skipped.names))
        skipped.check(f", so {self.dataset} has no scores. Run again to go on with only those")
        if not comm.is_main_process():
            return {}
        if comm.get_world_size() > 1:
            log.reload()
        if not all(key in log for key in keys):
            raise InputError("the other machines' results are missing: they must share OUTPUT_DIR")
        results = self.conclude(lambda index: log[keys[index]])
        wall = (perf_counter() - start) / len(remaining) if remaining else math.nan
        results["seconds_per_image"]["wall"] = wall
        return {
            "dataset": self.dataset,
            "images": len(self.records),
            **results,
            "classes_from": self.model_classes.origin,
            "images_per_second": 1 / wall,
            "settings": describe_settings(self.cfg),
            "seconds_building": building_seconds() - built_before,
            "environment": describe_environment(self.cfg.MODEL.DEVICE),
        }

    def _infer(
        self, model: MetaArch, keys: Mapping[int, str], observe: Callable[[int, Result], None]
    ) -> SkippedFiles:
        """Run the records of these indices, and add each one's entry to the log, under its key.

        Loading, the model and scoring overlap, and each is only a few images ahead of the next.
        """
        prepare, metrics = getattr(model, "prepare", None) or InputMaker(self.cfg), self.metrics()
        threads = self.cfg.DATALOADER.NUM_WORKERS
        if model.device.type == "cpu":  # more would only take cores from the model
            threads = min(threads, 1)
        skipped, writing, passes = SkippedFiles(), Lock(), count()

        def load(record: Record) -> Record:
            return prepare.of_dataset(read_record_photo(record), record)

        def score(numbered: tuple[int, tuple[Record, Outcome]]) -> None:
            start, (index, (record, result)) = perf_counter(), numbered
            if isinstance(result, Failure):
                skipped.add(result)
                return
            observe(index, result)
            entry = self.entry(record, result, metrics) | {"in_fp32": result.overflowed}
            if result.seconds and next(passes) >= warm_up_passes(len(keys)):
                entry["seconds"] = {**result.seconds, "scoring": perf_counter() - start}
            with writing:
                self._log.add(keys[index], entry)

        loop, records = InferenceLoop(self.batch_size, threads), (self.records[i] for i in keys)
        with ExitStack() as stack, inference_context(model):
            outcomes = stack.enter_context(closing(loop.run(model, records, load, timed_launch)))
            scored = prefetch(score, zip(keys, outcomes, strict=True), threads, 4 * self.batch_size)
            shown = {"unit": "image", "leave": False, "disable": comm.get_rank() > 0}
            for _ in progress(
                stack.enter_context(closing(scored)), self.dataset, len(keys), **shown
            ):
                pass
        return skipped

    def entry(self, record: Record, result: Result, metrics: Sequence[Metric]) -> Record:
        """Return all that is kept of one image: its tallies, and its part of each result file."""
        truth = self.labels(record)
        tallies = {metric.name: metric.match(result, truth) for metric in metrics}
        entry: Record = {"tallies": tallies_to_json(tallies)}
        if result.objects and INSTANCE_RESULTS in self.files:
            objects = Result(result.objects).with_classes(self._ids).objects
            assert objects is not None
            image = {"image_id": record["image_id"]}
            results = coco_writer.instance_results(objects, self._ids)
            entry[INSTANCE_RESULTS] = coco_writer.chunk_text([image | part for part in results])
        if result.segments and PANOPTIC_RESULTS in self.files:
            ids = {index: c["id"] for index, c in enumerate(self.classes) if c["id"] is not None}
            segments = Result(segments=result.segments).with_classes(ids).segments
            assert segments is not None
            entry[PANOPTIC_RESULTS] = {
                "segments_info": coco_writer.segment_results(segments, ids),
                "png": coco_writer.segments_png(segments),
            }
        return entry

    def conclude(self, entry_of: Callable[[int], Record]) -> dict[str, Any]:
        """Write the result files from each record's entry, and return the scores and times.

        `tallies` then holds each metric's, in the order of the images' ids.
        """
        indices = self.by_image_id()
        if self.outputs:
            self._write_files(self.outputs, indices, entry_of)
        self.tallies, passes, in_fp32 = defaultdict[str, list[Tally]](list), [], 0
        for entry in map(entry_of, indices):
            passes.append(entry.get("seconds"))
            in_fp32 += entry.get("in_fp32", False)
            for name, tally in tallies_from_json(entry["tallies"]).items():
                self.tallies[name].append(tally)
        seconds = mean_by_part([*filter(None, passes)])
        return self.summary(self.tallies) | {
            "seconds_per_image": seconds,
            "fp16_overflows": in_fp32,
        }

    def _write_files(
        self, outputs: Outputs, indices: list[int], entry_of: Callable[[int], Record]
    ) -> None:
        records, folder = [self.records[index] for index in indices], self.folder
        for name in self.files:
            parts = (entry_of(index)[name] for index in indices)
            with outputs.writing(folder / name) as scratch:
                if name == INSTANCE_RESULTS:
                    write_instance_results(scratch, parts)
                else:
                    write_panoptic_results(scratch, records, parts)
            if upload := self._uploads.get(name):
                with outputs.writing(folder / upload) as scratch:
                    write_upload(scratch, outputs.folder / folder / name, upload)
        current = {*self.files, *self._uploads.values()}
        earlier = [Path(name) for name in outputs.written_files(folder.parts[0])]
        if outdated := [
            path for path in earlier if path.parent == folder and path.name not in current
        ]:
            moved_to = outputs.move_aside(path.as_posix() for path in outdated)
            logger.warning("an earlier run's %s moved to %s", outdated[0].name, moved_to)

    def by_image_id(self) -> list[int]:
        """Return the records' indices in the order that equal scores rank, as in pycocotools."""
        ids = [id_order(record.get("image_id", 0)) for record in self.records]
        return sorted(range(len(ids)), key=ids.__getitem__)

    def summary(self, tallies: Mapping[str, Sequence[Tally]]) -> dict[str, Any]:
        figures = {
            SCORES[score_of(n)][0]: summarise(n, parts, self.classes)
            for n, parts in tallies.items()
        }
        logger.info("Scores on %s: %s", self.dataset, figures)
        return figures

    def discard(self) -> None:
        self._log.discard()

    def keys(self, model: MetaArch) -> tuple[str, list[str]]:
        """Return the run's key and each image's, which is its photo and its labels, by content."""
        classes = self.model_classes.categories, self.classes, self._ids
        run_key = resume_key(model, self.cfg, sorted(self.files), self.tasks, classes)
        return run_key, [
            digest(index, json.dumps(record, default=digest), [*map(record.get, FILE_KEYS)])
            for index, record in enumerate(self.records)
        ]


def by_shape(records: Sequence[Record]) -> list[int]:
    """Order photos so that inputs of one padded size follow each other: resizing keeps a shape."""
    shapes = [(height / width, height) for height, width in map(record_size, records)]
    return sorted(range(len(records)), key=shapes.__getitem__)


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
        score = results[task].get(metric, math.nan) if type(results.get(task)) is dict else math.nan
        if not abs(score - value) <= tolerance:
            raise InputError(
                f"{task} {metric} is {score:.2f}, but TEST.EXPECTED_RESULTS says "
                f"{value:g} within {tolerance:g}"
            )
