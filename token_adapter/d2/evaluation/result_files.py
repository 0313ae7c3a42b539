"""Predictions in the formats of COCO's test server, written an image at a time."""

from __future__ import annotations

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode

from token_adapter.d2.data.coco_json import Record, read_categories
from token_adapter.d2.data.matching import match_classes
from token_adapter.d2.modeling.classes import Classes, dataset_classes
from token_adapter.io.photos import encoded_picture, segment_id_image
from token_adapter.metrics.ap import Objects
from token_adapter.metrics.pq import Segments
from token_adapter.metrics.runs import relabelled

INSTANCE_RESULTS, PANOPTIC_RESULTS = "coco_instances_results.json", "panoptic_results.zip"


def instance_results(objects: Objects, image_id: Any, ids: Mapping[int, Any]) -> str:
    """Return one image's part of the list. `ids` are the dataset's, of the classes that it has."""
    assert objects.scores is not None
    boxes = BoxMode.convert(objects.boxes, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS).tolist()
    entries = []
    for index, (kind, score) in enumerate(
        zip(objects.classes.tolist(), objects.scores.tolist(), strict=True)
    ):
        if kind in ids:
            entry = {"image_id": image_id, "category_id": ids[kind], "bbox": boxes[index]}
            entries.append(entry | {"score": score})
            if objects.masks is not None:
                mask = objects.masks[index]
                entries[-1]["segmentation"] = {**mask, "counts": mask["counts"].decode()}
    return json.dumps(entries)[1:-1]


def write_instance_results(path: Path, parts: Iterable[str]) -> None:
    with path.open("w") as file:
        file.write("[")
        for index, part in enumerate(filter(None, parts)):
            file.write(", " * bool(index) + part)
        file.write("]\n")


def panoptic_result(segments: Segments, classes: Classes) -> Record:
    """Return one image's segments, of the classes that the dataset has, and their label image."""
    ids = {key: classes[kind]["id"] for key, kind in segments.classes.items()}
    listed = [{"id": key, "category_id": own} for key, own in ids.items() if own is not None]
    pixels = segments.ids.numpy()
    if len(listed) < len(ids):
        pixels = relabelled(pixels, {one["id"]: one["id"] for one in listed}, 0)
    return {"segments_info": listed, "png": encoded_picture(segment_id_image(pixels), "PNG")}


def write_panoptic_results(path: Path, records: list[Record], results: Iterable[Record]) -> None:
    folder, stems = Path(PANOPTIC_RESULTS).stem, [Path(one["file_name"]).stem for one in records]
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
        own, listed = read_categories(metadata.json_file), dataset_classes(dataset)
        of_panoptic = {
            listed[at]["id"]: own[i]["id"] for i, at in match_classes(own, listed).items()
        }
        ids = {place: of_panoptic.get(key, key) for place, key in ids.items()}
    return ids


def upload_names(dataset: str, files: Iterable[str]) -> dict[str, str]:
    """For one of COCO's test sets, name the archive of each result file as its server asks."""
    source = Path(MetadataCatalog.get(dataset).get("json_file") or "").stem
    if not (found := re.fullmatch(r"image_info_(test(-dev)?\d{4})", source)):
        return {}
    kinds = {INSTANCE_RESULTS: "detections", PANOPTIC_RESULTS: "panoptic"}
    return {name: f"{kinds[name]}_{found[1]}_tokenadapter_results.zip" for name in files}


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
