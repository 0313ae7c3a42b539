"""Predictions in the formats of COCO's test server, written an image at a time."""

from __future__ import annotations

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from detectron2.data import MetadataCatalog

from token_adapter.d2.data.classes import Classes, match_classes
from token_adapter.d2.data.coco_json import Record, read_categories
from token_adapter.d2.data.metadata import dataset_classes
from token_adapter.d2.evaluation.coco_writer import write_list

INSTANCE_RESULTS, PANOPTIC_RESULTS = "coco_instances_results.json", "panoptic_results.zip"


def write_instance_results(path: Path, results: Iterable[str]) -> None:
    with path.open("w") as file:
        write_list(file, results)


def write_panoptic_results(path: Path, records: list[Record], results: Iterable[Record]) -> None:
    folder = Path(PANOPTIC_RESULTS).stem
    stems = [Path(record["file_name"]).stem for record in records]
    repeats, annotations = Counter(stems), []
    with ZipFile(path, "w") as archive:
        for index, (record, stem, result) in enumerate(zip(records, stems, results, strict=True)):
            name = f"{stem}.png" if repeats[stem] == 1 else f"{stem}.{index}.png"
            archive.writestr(f"{folder}/{name}", base64.b64decode(result["png"]))
            image = {"image_id": record.get("image_id", 0), "file_name": name}
            annotations.append(image | {"segments_info": result["segments_info"]})
        archive.writestr(f"{folder}.json", json.dumps({"annotations": annotations}))


def instance_ids(dataset: str, classes: Classes) -> dict[int, Any]:
    """Beside a panoptic file, the instance file may have ids of its own."""
    ids = {index: c["id"] for index, c in enumerate(classes) if c["id"] is not None}
    metadata = MetadataCatalog.get(dataset)
    if metadata.get("json_file") and metadata.get("panoptic_json"):
        things, panoptic = read_categories(metadata.json_file), dataset_classes(dataset)
        matches = match_classes(things, panoptic).items()
        thing_ids = {panoptic[target]["id"]: things[source]["id"] for source, target in matches}
        ids = {index: thing_ids.get(key, key) for index, key in ids.items()}
    return ids


def upload_names(dataset: str, files: Iterable[str]) -> dict[str, str]:
    """For one of COCO's test sets, name the archive of each result file as its server asks."""
    source = Path(MetadataCatalog.get(dataset).get("json_file") or "").stem
    if not (match := re.fullmatch(r"image_info_(test(-dev)?\d{4})", source)):
        return {}
    kinds = {INSTANCE_RESULTS: "detections", PANOPTIC_RESULTS: "panoptic"}
    return {name: f"{kinds[name]}_{match[1]}_tokenadapter_results.zip" for name in files}


def write_upload(path: Path, results: Path, name: str) -> None:
    """Pack `results` so that what the archive holds is called as it is: `name`."""
    stem = Path(name).stem
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        if results.suffix == ".json":
            archive.write(results, f"{stem}.json")
            return
        with ZipFile(results) as packed:
            for member in packed.namelist():
                archive.writestr(stem + member.removeprefix(results.stem), packed.read(member))
