"""Running a model over a dataset: metrics, and time by part of the model."""

from __future__ import annotations

import io
import logging
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators, inference_on_dataset
from detectron2.utils import comm
from torch import nn
from tqdm import tqdm

from token_adapter.d2.coco_format import Record
from token_adapter.d2.datasets import build_test_loader, check_class_count, load_records
from token_adapter.d2.evaluators import InstanceEvaluator, PanopticEvaluator, SemanticEvaluator
from token_adapter.d2.hook import describe_reduction
from token_adapter.errors import InputError
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timing import PartTimer, mean_after_warm_up

logger = logging.getLogger(__name__)


class Evaluation:
    """One dataset, checked against the config before any model is loaded."""

    def __init__(self, cfg: CfgNode, dataset: str, folder: Path | None = None) -> None:
        """Predictions are saved in `folder`, if there is one."""
        self.cfg, self.dataset = cfg, dataset
        self.records = load_records(dataset, cfg.TEST.MAX_IMAGES)
        check_class_count(cfg, dataset)
        self.evaluators = _build_evaluators(cfg, dataset, self.records, folder)

    def run(self, model: nn.Module) -> dict[str, Any]:
        """Return Detectron2's usual metrics, beside the settings and the timings."""
        loader = build_test_loader(self.cfg, self.records)
        quiet = not comm.is_main_process()
        progress = tqdm(loader, self.dataset, unit="image", leave=False, disable=quiet)
        with PartTimer(model) as timer, redirect_stdout(io.StringIO()) as chatter:
            metrics = inference_on_dataset(model, progress, DatasetEvaluators(self.evaluators))
        logger.info(chatter.getvalue())
        return {
            **metrics,
            "dataset": self.dataset,
            "images": len(self.records),
            "settings": describe_settings(self.cfg),
            "seconds_per_image": mean_after_warm_up(timer.passes),
            "environment": describe_environment(self.cfg.MODEL.DEVICE),
        }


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
) -> list[DatasetEvaluator]:
    outputs, metadata = cfg.MODEL.MaskDINO.TEST, MetadataCatalog.get(dataset)
    is_panoptic = "pan_seg_file_name" in records[0]
    evaluators: list[DatasetEvaluator] = []
    if outputs.INSTANCE_ON and metadata.get("json_file"):
        evaluators.append(InstanceEvaluator(dataset, folder))
    if outputs.PANOPTIC_ON and is_panoptic:
        evaluators.append(PanopticEvaluator(dataset))
    if outputs.SEMANTIC_ON and (is_panoptic or "sem_seg_file_name" in records[0]):
        evaluators.append(SemanticEvaluator(dataset, records))
    if not evaluators:
        raise InputError(f"the dataset {dataset} has no labels for what this model predicts")
    return evaluators
