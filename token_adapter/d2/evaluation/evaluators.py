"""Evaluators for each task. Each keeps one JSON-ready entry per image in `_predictions`.

They score against a dataset's `Labelled` records, which by default keep its own class order.
"""

from __future__ import annotations

import base64
import io
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils import comm
from hotcoco.panoptic import PanopticEval
from pycocotools import mask as rle

from token_adapter.d2.data.classes import Labelled
from token_adapter.d2.data.coco_json import Record, id_order, read_categories
from token_adapter.d2.data.datasets import load_records, read_semantic_labels, require_masks
from token_adapter.d2.data.matching import match_classes
from token_adapter.d2.data.shapes import encoded
from token_adapter.d2.evaluation.average_precision import match_image, percent, precisions, summary
from token_adapter.errors import InputError
from token_adapter.files import refuse_foreign, replacing
from token_adapter.label_images import segment_id_image
from token_adapter.modeling.classes import Classes, dataset_classes

logger = logging.getLogger(__name__)

Metrics = dict[str, dict[str, float]]

INSTANCE_RESULTS = "coco_instances_results.json"
PANOPTIC_RESULTS = "panoptic_results.zip"
_MARK = b"Token Adapter"


class _Evaluator(DatasetEvaluator):
    bulky = "results", "png"  # texts that a journal may replace, and that are read with `str`

    def __init__(self, labelled: Labelled) -> None:
        self._classes, self._ignore = labelled.classes, labelled.ignore
        self._records = {_key(record): record for record in labelled.records}
        self.reset()

    def reset(self) -> None:
        self._predictions: list[Record] = []

    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            record = self._records[_key(item)]
            entry = {"image_id": record.get("image_id", 0), **self._entry(record, output)}
            self._predictions.append(entry)

    def evaluate(self) -> Metrics:
        """Return the metrics in the main process, and none in the others."""
        entries = list(chain.from_iterable(comm.gather(self._predictions)))
        # Equal scores rank by image, however the images were shared out or resumed.
        entries.sort(key=lambda entry: id_order(entry["image_id"]))
        return self._metrics(entries) if entries else {}

    def _entry(self, record: Record, output: Record) -> Record:
        raise NotImplementedError

    def _metrics(self, entries: list[Record]) -> Metrics:
        raise NotImplementedError

    def _by_class(self, metric: str, values: Iterable[float], things: bool = False) -> Record:
        """Classes of one name get their ids too."""
        repeats = Counter(c["name"] for c in self._classes if c["id"] is not None)
        return {
            f"{metric}-{c['name']}" + f" (id {c['id']})" * (repeats[c["name"]] > 1): float(value)
            for c, value in zip(self._classes, values, strict=True)
            if c["id"] is not None and (c["isthing"] or not things)
        }


def _key(record: Record) -> tuple[str, Any]:
    return record["file_name"], record.get("image_id")


def _as_it_is(dataset: str, records: list[Record]) -> Labelled:
    return Labelled(
        records, dataset_classes(dataset), MetadataCatalog.get(dataset).get("ignore_label", 255)
    )


class InstanceEvaluator(_Evaluator):
    """Box and mask AP over the images that were seen. Without labels it only saves results."""

    def __init__(
        self,
        dataset: str,
        folder: Path | None = None,
        *,
        labelled: Labelled | None = None,
        tasks: tuple[str, ...] = ("bbox", "segm"),
        limit: int = 100,
    ) -> None:
        """At most `limit` detections of a class count in one image."""
        labelled = labelled or _as_it_is(dataset, load_records(dataset, instances=True))
        super().__init__(labelled)
        if "segm" in tasks:
            require_masks(labelled.records, dataset)
        has_labels = any(record.get("annotations") for record in labelled.records)
        self._folder, self._tasks, self._limit = folder, tasks if has_labels else (), limit
        self._ids = _instance_ids(dataset, self._classes)
        if folder:
            refuse_foreign(folder / INSTANCE_RESULTS, _is_our_list)

    def _entry(self, record: Record, output: Record) -> Record:
        found = instances_to_coco_json(output["instances"].to("cpu"), record["image_id"])
        size = output["instances"].image_size
        entry: Record = {
            task: match_image(record["annotations"], found, task, size, self._limit)
            for task in self._tasks
        }
        if self._folder:
            listed = (one for one in found if one["category_id"] in self._ids)
            own = [{**one, "category_id": self._ids[one["category_id"]]} for one in listed]
            entry["results"] = json.dumps(own)[1:-1]
        return entry | self._more(record, found, size)

    def _more(self, record: Record, found: list[Record], size: tuple[int, int]) -> Record:
        return {}

    def _metrics(self, entries: list[Record]) -> Metrics:
        if self._folder:
            with replacing(self._folder / INSTANCE_RESULTS) as path, path.open("w") as file:
                file.write("[")
                for index, text in enumerate(filter(None, (str(e["results"]) for e in entries))):
                    file.write(", " * bool(index) + text)
                file.write("]\n")
        metrics = {}
        for task in self._tasks:
            values = precisions([entry[task] for entry in entries], len(self._classes))
            logger.info("Average Precision, %s: %s", task, summary(values))
            by_class = self._by_class("AP", map(percent, values[0].T), things=True)
            metrics[task] = summary(values) | by_class
        return metrics


def _is_our_list(path: Path) -> bool:
    """Detectron2's evaluator writes the same file, but a second one beside it."""
    with path.open("rb") as file:
        is_list = file.read(13).startswith((b'[{"image_id":', b"[]"))
    return is_list and not path.with_name("instances_predictions.pth").exists()


def _instance_ids(dataset: str, classes: Classes) -> dict[int, Any]:
    """Beside a panoptic file, the instance file may have ids of its own."""
    ids = {index: c["id"] for index, c in enumerate(classes) if c["id"] is not None}
    metadata = MetadataCatalog.get(dataset)
    if metadata.get("json_file") and metadata.get("panoptic_json"):
        own = read_categories(metadata.json_file)
        places = match_classes(own, classes, (), metadata.json_file, dataset)
        ids |= {place: own[index]["id"] for index, place in places.items()}
    return ids


class PromptedEvaluator(InstanceEvaluator):
    """Mask AP, and the mean IoU of each mask with the object whose box prompted it."""

    def _more(self, record: Record, found: list[Record], size: tuple[int, int]) -> Record:
        objects = [one for one in record["annotations"] if not one["iscrowd"]]
        ious = [
            float(rle.iou([own["segmentation"]], [encoded(one["segmentation"], *size)], [0])[0, 0])
            for own, one in zip(found, objects, strict=True)
        ]
        return {"ious": ious}

    def _metrics(self, entries: list[Record]) -> Metrics:
        ious = np.array([iou for entry in entries for iou in entry["ious"]])
        return {
            **super()._metrics(entries),
            "prompted": {"mIoU": percent(ious), "prompts": len(ious)},
        }


class PanopticEvaluator(_Evaluator):
    """PQ, by hotcoco, as panopticapi is on no registry. Without labels it only saves results."""

    def __init__(
        self, dataset_name: str, output_dir: Path | None = None, *, labelled: Labelled | None = None
    ) -> None:
        super().__init__(labelled or _as_it_is(dataset_name, load_records(dataset_name)))
        self._folder = output_dir and Path(output_dir)
        if self._folder:
            refuse_foreign(self._folder / PANOPTIC_RESULTS, _has_our_mark)

    def _entry(self, record: Record, output: Record) -> Record:
        ids, segments = output["panoptic_seg"]
        listed = [one for one in segments if self._classes[one["category_id"]]["id"] is not None]
        ids, png = ids.cpu().numpy(), io.BytesIO()
        if len(listed) < len(segments):
            ids = ids * np.isin(ids, [one["id"] for one in listed])
        segment_id_image(ids).save(png, format="PNG")
        return {
            "file_name": record["file_name"],
            "segments_info": [
                {key: int(one[key]) for key in ("id", "category_id")} for one in listed
            ],
            "png": base64.b64encode(png.getvalue()).decode(),
        }

    def _metrics(self, entries: list[Record]) -> Metrics:
        if self._folder:
            self._save(entries, self._folder / PANOPTIC_RESULTS)
        records = [self._records[_key(entry)] for entry in entries]
        if "pan_seg_file_name" not in records[0]:
            return {}
        # The scorer takes only whole numbers as ids, so images and classes go by their places.
        shared = {
            "images": [{"id": index, "file_name": ""} for index in range(len(entries))],
            "categories": [
                {**category, "id": index} for index, category in enumerate(self._classes)
            ],
        }
        truths, found = [], []
        with tempfile.TemporaryDirectory() as folder:
            for index, (entry, record) in enumerate(zip(entries, records, strict=True)):
                Path(folder, f"{index}.png").write_bytes(base64.b64decode(str(entry["png"])))
                found.append(_annotation(index, f"{index}.png", entry["segments_info"]))
                file = str(Path(record["pan_seg_file_name"]).absolute())
                truths.append(_annotation(index, file, list(map(_truth, record["segments_info"]))))
            sides = ({**shared, "annotations": own} for own in (truths, found))
            scorer = PanopticEval(*sides, gt_folder=folder, pred_folder=folder)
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

    def _save(self, entries: list[Record], path: Path) -> None:
        """Write the archive that COCO's test server takes."""
        stems = Counter(Path(entry["file_name"]).stem for entry in entries)
        annotations = []
        with replacing(path) as scratch, ZipFile(scratch, "w") as archive:
            for index, entry in enumerate(entries):
                stem = Path(entry["file_name"]).stem
                name = f"{stem}.png" if stems[stem] == 1 else f"{stem}.{index}.png"
                archive.writestr(f"{path.stem}/{name}", base64.b64decode(str(entry["png"])))
                segments = [
                    {**one, "category_id": self._classes[one["category_id"]]["id"]}
                    for one in entry["segments_info"]
                ]
                annotations.append(_annotation(entry["image_id"], name, segments))
            archive.writestr(f"{path.stem}.json", json.dumps({"annotations": annotations}))
            archive.comment = _MARK


def _has_our_mark(path: Path) -> bool:
    with suppress(BadZipFile), ZipFile(path) as archive:
        return archive.comment == _MARK
    return False


def _annotation(image_id: Any, file_name: str, segments: list[Record]) -> Record:
    return {"image_id": image_id, "file_name": file_name, "segments_info": segments}


def _truth(segment: Record) -> Record:
    return {key: int(segment.get(key, 0)) for key in ("id", "category_id", "area", "iscrowd")}


class SemanticEvaluator(_Evaluator):
    """mIoU, over the dataset's classes that occur in the labels or the predictions."""

    def __init__(
        self, dataset: str, records: list[Record], *, labelled: Labelled | None = None
    ) -> None:
        super().__init__(labelled or _as_it_is(dataset, records))

    def _entry(self, record: Record, output: Record) -> Record:
        classes = len(self._classes)
        predicted = output["sem_seg"].max(dim=0).indices.cpu().numpy()
        truth = read_semantic_labels(record, classes, self._ignore)
        file = record.get("sem_seg_file_name") or record["pan_seg_file_name"]
        if truth.shape != predicted.shape:
            raise InputError(f"{file} is {truth.shape}, but its image is {predicted.shape}")
        scored = truth != self._ignore
        counts = np.bincount(truth[scored] * classes + predicted[scored])
        cells = counts.nonzero()[0]
        return {"cells": cells.tolist(), "counts": counts[cells].tolist()}

    def _metrics(self, entries: list[Record]) -> Metrics:
        confusion = np.zeros((len(self._classes),) * 2)  # truth by prediction
        for entry in entries:
            confusion.flat[entry["cells"]] += entry["counts"]
        hits, labelled = confusion.diagonal(), confusion.sum(axis=1)
        if not labelled.any():
            raise InputError("every pixel of the label images is unlabelled")
        with np.errstate(invalid="ignore"):
            iou = 100 * hits / (labelled + confusion.sum(axis=0) - hits)
            accuracy = 100 * hits / labelled
        iou[[category["id"] is None for category in self._classes]] = np.nan
        metrics = {
            "mIoU": float(np.nanmean(iou)),
            "fwIoU": float(np.nansum(iou * labelled) / labelled.sum()),
            "mACC": float(np.nanmean(accuracy)),
            "pACC": float(100 * hits.sum() / labelled.sum()),
        }
        return {"sem_seg": metrics | self._by_class("IoU", iou) | self._by_class("ACC", accuracy)}
