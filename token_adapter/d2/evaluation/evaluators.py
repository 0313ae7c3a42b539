"""Detectron2's evaluators, with the parts replaced that fail on current libraries.

Each keeps one JSON-ready entry per image in `_predictions`.
"""

from __future__ import annotations

import base64
import io
import json
import tempfile
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, COCOPanopticEvaluator, DatasetEvaluator
from detectron2.utils import comm
from hotcoco.panoptic import PanopticEval

from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.data.coco_labels import read_instance_labels, read_panoptic_labels
from token_adapter.d2.data.datasets import read_semantic_labels
from token_adapter.errors import InputError
from token_adapter.files import write_json
from token_adapter.label_images import segment_id_image

Metrics = dict[str, dict[str, float]]


def _gather(predictions: list[Record]) -> list[Record]:
    """Return all processes' entries in the main process, and none in the others."""
    return list(chain.from_iterable(comm.gather(predictions)))


class InstanceEvaluator(COCOEvaluator):
    """Box and mask AP, by pycocotools, over the images that were seen."""

    _predictions: list[Record]

    def __init__(self, dataset: str, folder: Path | None = None) -> None:
        metadata = MetadataCatalog.get(dataset)
        with tempfile.TemporaryDirectory() as scratch:
            # pycocotools reads a clean copy, under a dataset name of its own.
            clean = MetadataCatalog.get(scratch).set(
                json_file=str(Path(scratch, "labels.json")),
                thing_dataset_id_to_contiguous_id=metadata.thing_dataset_id_to_contiguous_id,
            )
            Path(clean.json_file).write_text(json.dumps(read_instance_labels(metadata.json_file)))
            super().__init__(scratch, ("bbox", "segm"), distributed=False, use_fast_impl=False)
            MetadataCatalog.remove(scratch)
        self._folder = folder

    def evaluate(self) -> Metrics:
        self._predictions = _gather(self._predictions)
        if not self._predictions:
            return {}
        metrics = super().evaluate([entry["image_id"] for entry in self._predictions])
        if self._folder:
            found = [item for entry in self._predictions for item in entry["instances"]]
            write_json(self._folder / "coco_instances_results.json", found, indent=None)
        return metrics

    def _derive_coco_results(self, coco_eval: Any, iou_type: str, class_names: Any = None) -> Any:
        # A panoptic dataset's metadata lists stuff among the thing names.
        names = [category["name"] for _, category in sorted(self._coco_api.cats.items())]
        return super()._derive_coco_results(coco_eval, iou_type, names)


class PanopticEvaluator(COCOPanopticEvaluator):
    """PQ, by hotcoco: panopticapi is on no package registry."""

    _predictions: list[Record]

    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            ids, segments = output["panoptic_seg"]
            png = io.BytesIO()
            segment_id_image(ids.cpu().numpy()).save(png, format="PNG")
            self._predictions.append(
                {
                    "image_id": item["image_id"],
                    "segments_info": [self._convert_category_id(dict(s)) for s in segments],
                    "png": base64.b64encode(png.getvalue()).decode(),
                }
            )

    def evaluate(self) -> Metrics:
        predictions = _gather(self._predictions)
        if not predictions:
            return {}
        seen = {entry["image_id"] for entry in predictions}
        masks = self._metadata.panoptic_root
        truth = read_panoptic_labels(self._metadata.panoptic_json, masks, seen)
        with tempfile.TemporaryDirectory() as folder:
            annotations = []
            for index, entry in enumerate(predictions):
                annotation = {**entry, "file_name": f"{index}.png"}
                Path(folder, f"{index}.png").write_bytes(base64.b64decode(annotation.pop("png")))
                annotations.append(annotation)
            scorer = PanopticEval(
                truth,
                {**truth, "annotations": annotations},
                gt_folder=masks,
                pred_folder=folder,
            )
            scorer.evaluate()
        scores = scorer.results()
        return {
            "panoptic_seg": {
                f"{metric.upper()}{suffix}": (
                    100 * scores[group][metric] if scores[group]["n"] else float("nan")
                )
                for group, suffix in (("All", ""), ("Things", "_th"), ("Stuff", "_st"))
                for metric in ("pq", "sq", "rq")
            }
        }


class SemanticEvaluator(DatasetEvaluator):
    """mIoU, over the classes that occur in the labels or the predictions."""

    def __init__(self, dataset: str, records: list[Record]) -> None:
        metadata = MetadataCatalog.get(dataset)
        self._names, self._ignore = metadata.stuff_classes, metadata.ignore_label
        self._records = {record["file_name"]: record for record in records}

    def reset(self) -> None:
        self._predictions: list[Record] = []

    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        classes = len(self._names)
        for item, output in zip(inputs, outputs, strict=True):
            record = self._records[item["file_name"]]
            predicted = output["sem_seg"].max(dim=0).indices.cpu().numpy()
            truth = read_semantic_labels(record, classes, self._ignore)
            file = record.get("sem_seg_file_name") or record["pan_seg_file_name"]
            if truth.shape != predicted.shape:
                raise InputError(f"{file} is {truth.shape}, but its image is {predicted.shape}")
            scored = truth != self._ignore
            counts = np.bincount(truth[scored] * classes + predicted[scored])
            cells = counts.nonzero()[0]
            self._predictions.append({"cells": cells.tolist(), "counts": counts[cells].tolist()})

    def evaluate(self) -> Metrics:
        predictions = _gather(self._predictions)
        if not predictions:
            return {}
        confusion = np.zeros((len(self._names),) * 2)  # truth by prediction
        for entry in predictions:
            confusion.flat[entry["cells"]] += entry["counts"]
        hits, labelled = confusion.diagonal(), confusion.sum(axis=1)
        with np.errstate(invalid="ignore"):
            iou = 100 * hits / (labelled + confusion.sum(axis=0) - hits)
            accuracy = 100 * hits / labelled
        metrics = {
            "mIoU": np.nanmean(iou),
            "fwIoU": np.nansum(iou * labelled) / labelled.sum(),
            "mACC": np.nanmean(accuracy),
            "pACC": 100 * hits.sum() / labelled.sum(),
            **{f"IoU-{name}": value for name, value in zip(self._names, iou, strict=True)},
            **{f"ACC-{name}": value for name, value in zip(self._names, accuracy, strict=True)},
        }
        return {"sem_seg": {key: float(value) for key, value in metrics.items()}}
