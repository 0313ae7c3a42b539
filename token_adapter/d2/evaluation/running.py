"""Running a model over a dataset: metrics, and time by part of the model."""

from __future__ import annotations

import hashlib
import io
import logging
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm
from tqdm import tqdm

from token_adapter.d2.config.loading import predicted_tasks, with_overrides
from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.data.datasets import build_test_loader, check_class_count, load_records
from token_adapter.d2.evaluation.evaluators import (
    InstanceEvaluator,
    PanopticEvaluator,
    SemanticEvaluator,
)
from token_adapter.d2.evaluation.journal import Journal
from token_adapter.errors import InputError
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timing import PartTimer, after_warm_up, mean_by_part
from token_adapter.modeling.hook import describe_reduction
from token_adapter.modeling.meta_arch import MetaArch

logger = logging.getLogger(__name__)


class Evaluation:
    """One dataset, checked against the config before any model is loaded."""

    def __init__(self, cfg: CfgNode, dataset: str, folder: Path | None = None) -> None:
        """With a `folder`, predictions are saved there and an interrupted run can resume."""
        self.cfg, self.dataset, self.folder = cfg, dataset, folder
        self.records = load_records(dataset, cfg.TEST.MAX_IMAGES)
        self.evaluators = _build_evaluators(cfg, dataset, self.records, folder)
        check_class_count(cfg, dataset)

    def run(self, model: MetaArch) -> dict[str, Any]:
        """Return Detectron2's usual metrics, beside the settings and the timings."""
        is_main = comm.is_main_process()
        unfinished = self.folder and self.folder / f"unfinished-{self.fingerprint(model)}"
        journal = Journal(self.evaluators, unfinished, restores=is_main)
        comm.synchronize()  # all have read the journal before any adds to it
        if journal.earlier:
            logger.warning("resuming %s after %d images", self.dataset, len(journal.earlier))
        numbered = [{**record, "position": i} for i, record in enumerate(self.records)]
        left = [record for record in numbered if record["position"] not in journal.earlier]
        loader = build_test_loader(self.cfg, left[comm.get_rank() :: comm.get_world_size()])
        progress = tqdm(loader, self.dataset, unit="image", leave=False, disable=not is_main)
        with PartTimer(model) as timer, redirect_stdout(io.StringIO()) as chatter:
            metrics = inference_on_dataset(model, progress, journal)
        logger.info(chatter.getvalue())
        passes = list(chain.from_iterable(comm.all_gather(after_warm_up(timer.passes))))
        if is_main:
            journal.discard()
        return {
            **metrics,
            "dataset": self.dataset,
            "images": len(self.records),
            "settings": describe_settings(self.cfg),
            "seconds_per_image": mean_by_part(passes),
            "environment": describe_environment(self.cfg.MODEL.DEVICE),
        }

    def fingerprint(self, model: MetaArch) -> str:
        """Hash what the results depend on: the settings, the weights, the images and the labels."""
        settings = with_overrides(self.cfg, {"OUTPUT_DIR": "", "DATALOADER.NUM_WORKERS": 0}).dump()
        # The largest values of a tensor are the same for any number of threads; its sum is not.
        weights = [(t.max().item(), t.flatten()[:8].tolist()) for t in model.state_dict().values()]
        files = [
            (record[key], Path(record[key]).stat().st_mtime_ns)
            for record in self.records
            for key in ("file_name", "sem_seg_file_name", "pan_seg_file_name")
            if key in record
        ]
        return hashlib.sha256(repr((settings, weights, files)).encode()).hexdigest()[:16]


def describe_settings(cfg: CfgNode) -> dict[str, Any]:
    return {
        "reduction": describe_reduction(cfg),
        "TOKEN_ADAPTER": dict(cfg.MODEL.TOKEN_ADAPTER),
        "PRECISION": cfg.MODEL.PRECISION,
        "WEIGHTS": cfg.MODEL.WEIGHTS,
        "MIN_SIZE_TEST": cfg.INPUT.MIN_SIZE_TEST,
        "MAX_SIZE_TEST": cfg.INPUT.MAX_SIZE_TEST,
    }


def _build_evaluators(
    cfg: CfgNode, dataset: str, records: list[Record], folder: Path | None
) -> list[Any]:
    tasks, is_panoptic = predicted_tasks(cfg), "pan_seg_file_name" in records[0]
    evaluators: list[Any] = []
    if "instance" in tasks and MetadataCatalog.get(dataset).get("json_file"):
        evaluators.append(InstanceEvaluator(dataset, folder))
    if "panoptic" in tasks and is_panoptic:
        evaluators.append(PanopticEvaluator(dataset))
    if "semantic" in tasks and (is_panoptic or "sem_seg_file_name" in records[0]):
        evaluators.append(SemanticEvaluator(dataset, records))
    if not evaluators:
        raise InputError(f"the dataset {dataset} has no labels for what this model predicts")
    return evaluators
