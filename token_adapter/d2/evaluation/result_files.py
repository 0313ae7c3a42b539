"""A dataset's predictions in the formats of COCO's test server, written an image at a time."""

from __future__ import annotations

import base64
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from detectron2.data import MetadataCatalog

from token_adapter.d2.data.classes import match_classes
from token_adapter.d2.data.coco_json import Record, read_categories
from token_adapter.d2.data.metadata import dataset_classes
from token_adapter.d2.evaluation import coco_writer
from token_adapter.d2.evaluation.evaluator import Evaluator
from token_adapter.d2.modeling.meta_arch import OBJECT_TASKS, predicted_tasks
from token_adapter.d2.modeling.result import Result
from token_adapter.io.writing import Outputs

logger = logging.getLogger(__name__)

INSTANCE_RESULTS, PANOPTIC_RESULTS = "coco_instances_results.json", "panoptic_results.zip"
_FILE_OF_TASK = dict.fromkeys(OBJECT_TASKS, INSTANCE_RESULTS) | {"panoptic": PANOPTIC_RESULTS}


class ResultFiles:
    """The files below `inference/DATASET`: of the labelled tasks or, without labels, of all."""

    def __init__(self, evaluator: Evaluator, outputs: Outputs) -> None:
        self.evaluator, self.outputs = evaluator, outputs
        self.folder = Path("inference", evaluator.dataset.replace("/", "%2F"))
        tasks = evaluator.tasks or predicted_tasks(evaluator.cfg)
        self.names = sorted({_FILE_OF_TASK[task] for task in tasks if task in _FILE_OF_TASK})
        self.uploads = _upload_names(evaluator.dataset, self.names)
        classes = enumerate(evaluator.classes)
        self.ids = {index: entry["id"] for index, entry in classes if entry["id"] is not None}
        self.instance_ids = self._instance_ids() if INSTANCE_RESULTS in self.names else {}

    def check(self) -> None:
        self.outputs.check(*(self.folder / name for name in (*self.names, *self.uploads.values())))

    def parts(self, record: Record, result: Result) -> Record:
        """Return one image's part of each file, as JSON values."""
        parts: Record = {}
        if INSTANCE_RESULTS in self.names:
            objects = Result(result.objects).with_classes(self.instance_ids).objects
            assert objects is not None
            entries = coco_writer.instance_results(objects, self.instance_ids)
            image = {"image_id": record["image_id"]}
            parts[INSTANCE_RESULTS] = coco_writer.chunk_text([image | entry for entry in entries])
        if PANOPTIC_RESULTS in self.names:
            segments = Result(segments=result.segments).with_classes(self.ids).segments
            assert segments is not None
            parts[PANOPTIC_RESULTS] = {
                "segments_info": coco_writer.segment_results(segments, self.ids),
                "png": coco_writer.segments_png(segments),
            }
        return parts

    def write(self, parts_of: Callable[[int], Record]) -> None:
        """Write the files from each record's `parts`, and move aside those of other tasks."""
        outputs, folder, indices = self.outputs, self.folder, self.evaluator.by_image_id()
        for name in self.names:
            parts = (parts_of(index)[name] for index in indices)
            with outputs.writing(folder / name) as scratch:
                if name == INSTANCE_RESULTS:
                    with scratch.open("w") as file:
                        coco_writer.write_list(file, parts)
                else:
                    _write_panoptic(scratch, [self.evaluator.records[i] for i in indices], parts)
            if upload := self.uploads.get(name):
                with outputs.writing(folder / upload) as scratch:
                    _write_upload(scratch, outputs.folder / folder / name, upload)
        current = {*self.names, *self.uploads.values()}
        earlier = map(Path, outputs.written_files(folder.parts[0]))
        outdated = [path for path in earlier if path.parent == folder and path.name not in current]
        if outdated:
            moved_to = outputs.move_aside(path.as_posix() for path in outdated)
            logger.warning("an earlier run's %s moved to %s", outdated[0].name, moved_to)

    def _instance_ids(self) -> dict[int, Any]:
        """Beside a panoptic file, the instance file may have ids of its own."""
        metadata = MetadataCatalog.get(self.evaluator.dataset)
        if not (metadata.get("json_file") and metadata.get("panoptic_json")):
            return self.ids
        things, panoptic = read_categories(metadata.json_file), dataset_classes(metadata.name)
        matches = match_classes(things, panoptic).items()
        thing_ids = {panoptic[target]["id"]: things[source]["id"] for source, target in matches}
        return {index: thing_ids.get(key, key) for index, key in self.ids.items()}


def _write_panoptic(path: Path, records: list[Record], parts: Iterable[Record]) -> None:
    folder = Path(PANOPTIC_RESULTS).stem
    stems = [Path(record["file_name"]).stem for record in records]
    repeats, annotations = Counter(stems), []
    with ZipFile(path, "w") as archive:
        for index, (record, stem, part) in enumerate(zip(records, stems, parts, strict=True)):
            name = f"{stem}.png" if repeats[stem] == 1 else f"{stem}.{index}.png"
            archive.writestr(f"{folder}/{name}", base64.b64decode(part["png"]))
            image = {"image_id": record.get("image_id", 0), "file_name": name}
            annotations.append(image | {"segments_info": part["segments_info"]})
        archive.writestr(f"{folder}.json", json.dumps({"annotations": annotations}))


def _upload_names(dataset: str, files: Iterable[str]) -> dict[str, str]:
    """For one of COCO's test sets, name the archive of each result file as its server asks."""
    source = Path(MetadataCatalog.get(dataset).get("json_file") or "").stem
    if not (match := re.fullmatch(r"image_info_(test(-dev)?\d{4})", source)):
        return {}
    kinds = {INSTANCE_RESULTS: "detections", PANOPTIC_RESULTS: "panoptic"}
    return {name: f"{kinds[name]}_{match[1]}_tokenadapter_results.zip" for name in files}


def _write_upload(path: Path, results: Path, name: str) -> None:
    """Pack `results` so that what the archive holds is called as it is: `name`."""
    stem = Path(name).stem
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        if results.suffix == ".json":
            archive.write(results, f"{stem}.json")
            return
        with ZipFile(results) as packed:
            for member in packed.namelist():
                archive.writestr(stem + member.removeprefix(results.stem), packed.read(member))
