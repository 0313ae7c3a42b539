"""Running a model over a dataset: its records go into the loop, and results into a resume log."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import count
from threading import Lock
from time import perf_counter
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import FILE_KEYS, read_record_photo
from token_adapter.d2.engine.loop import InferenceLoop, Outcome, batch_size
from token_adapter.d2.engine.timing import timed_launch
from token_adapter.d2.evaluation.evaluator import Evaluator
from token_adapter.d2.evaluation.labels import record_size
from token_adapter.d2.evaluation.result_files import ResultFiles
from token_adapter.d2.modeling.inputs import InputMaker
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.result import Result
from token_adapter.errors import Failure, InputError, SkippedFiles
from token_adapter.io.digest import digest
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog, resume_key
from token_adapter.io.threads import prefetch
from token_adapter.io.writing import Outputs
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timer import mean_by_part, warm_up_passes
from token_adapter.metrics.metric import Metric, Tally, tallies_from_json, tallies_to_json
from token_adapter.ops.graphs import building_seconds
from token_adapter.setting import Setting

logger = logging.getLogger(__name__)


class Evaluation(Evaluator):
    """With `outputs`, predictions are saved below them, and an interrupted run can resume."""

    def __init__(self, cfg: CfgNode, dataset: str, outputs: Outputs | None = None) -> None:
        self.batch_size = batch_size(cfg)
        super().__init__(cfg, dataset, saves=outputs is not None)
        self.files, self._log = outputs and ResultFiles(self, outputs), ResumeLog()
        if self.files and comm.is_main_process():
            self.files.check()

    def run(
        self, model: MetaArch, observe: Callable[[int, Result], None] = lambda *_: None
    ) -> dict[str, Any]:
        """Return Detectron2's usual metrics, beside the settings and the timings.

        Only the main process gets the metrics. The work stays stored until `discard`. `observe`
        sees each new result, with its record's index.
        """
        log, keys = ResumeLog(), [str(index) for index in range(len(self.records))]
        if self.files:
            path = self.files.outputs.folder / self.files.folder / "unfinished.jsonl"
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
            "settings": _describe_settings(self.cfg),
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
            entry = self.entry(record, result, metrics)
            if result.seconds and next(passes) >= warm_up_passes(len(keys)):
                entry["seconds"] = {**result.seconds, "scoring": perf_counter() - start}
            with writing:
                self._log.add(keys[index], entry)

        loop, records = InferenceLoop(self.batch_size, threads), (self.records[i] for i in keys)
        with ExitStack() as stack, inference_context(model):
            outcomes = stack.enter_context(closing(loop.run(model, records, load, timed_launch)))
            scored = prefetch(score, zip(keys, outcomes, strict=True), threads, 4 * self.batch_size)
            stack.enter_context(closing(scored))
            options = {"unit": "image", "leave": False, "disable": not comm.is_main_process()}
            for _ in progress(scored, self.dataset, len(keys), **options):
                pass
        return skipped

    def entry(self, record: Record, result: Result, metrics: Sequence[Metric]) -> Record:
        """Return all that is kept of one image: its tallies, and its part of each result file."""
        truth = self.labels(record)
        tallies = {metric.name: metric.match(result, truth) for metric in metrics}
        parts = self.files.parts(record, result) if self.files else {}
        return {"tallies": tallies_to_json(tallies), "in_fp32": result.overflowed, **parts}

    def conclude(self, entry_of: Callable[[int], Record]) -> dict[str, Any]:
        """Write the result files from each record's entry, and return the scores and times.

        `tallies` then holds each metric's, in the order of the images' ids.
        """
        if self.files:
            self.files.write(entry_of)
        self.tallies, passes, overflows = defaultdict[str, list[Tally]](list), [], 0
        for entry in map(entry_of, self.by_image_id()):
            passes.append(entry.get("seconds"))
            overflows += entry["in_fp32"]
            for name, tally in tallies_from_json(entry["tallies"]).items():
                self.tallies[name].append(tally)
        scores, seconds = self.summary(self.tallies), mean_by_part([*filter(None, passes)])
        return {**scores, "seconds_per_image": seconds, "fp16_overflows": overflows}

    def discard(self) -> None:
        self._log.discard()

    def keys(self, model: MetaArch) -> tuple[str, list[str]]:
        """Return the run's key and each image's, which is its photo and its labels, by content."""
        files = self.files and (self.files.names, self.files.instance_ids)
        classes = self.model_classes.categories, self.classes
        run_key = resume_key(model, self.cfg, files, self.tasks, classes)
        return run_key, [
            digest(index, json.dumps(record, default=digest), [*map(record.get, FILE_KEYS)])
            for index, record in enumerate(self.records)
        ]


def by_shape(records: Sequence[Record]) -> list[int]:
    """Order photos so that inputs of one padded size follow each other: resizing keeps a shape."""
    shapes = [(height / width, height) for height, width in map(record_size, records)]
    return sorted(range(len(records)), key=shapes.__getitem__)


def _describe_settings(cfg: CfgNode) -> dict[str, Any]:
    return {
        "reduction": cfg.MODEL.ONNX.SETTING or Setting.from_config(cfg).reduction,
        "TOKEN_ADAPTER": dict(cfg.MODEL.TOKEN_ADAPTER),
        "PRECISION": cfg.MODEL.PRECISION,
        "IMS_PER_BATCH": batch_size(cfg),
        "WEIGHTS": cfg.MODEL.WEIGHTS,
        "MIN_SIZE_TEST": cfg.INPUT.MIN_SIZE_TEST,
        "MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TEST,
    }
