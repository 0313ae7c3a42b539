"""Registering any dataset in COCO's instance or panoptic format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from token_adapter.d2.data.coco_labels import read_coco_json
from token_adapter.errors import InputError

Record = dict[str, Any]


class CocoFiles(NamedTuple):
    images: Path
    instances: Path | None = None
    panoptic: Path | None = None
    panoptic_masks: Path | None = None


def register_coco_format(
    name: str,
    files: CocoFiles,
    categories: Sequence[Mapping[str, Any]],
    prepare: Callable[[], object] = lambda: None,
) -> None:
    """Number the classes by id, things before stuff. `prepare` runs before the files are read."""
    ordered = sorted(categories, key=lambda c: (not c.get("isthing", 1), c["id"]))
    classes = {category["id"]: index for index, category in enumerate(ordered)}
    things = {c["id"]: classes[c["id"]] for c in ordered if c.get("isthing", 1)}
    names = [category["name"] for category in ordered]

    def load() -> list[Record]:
        prepare()
        return _load(files, classes, things)

    if name in DatasetCatalog:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)
    DatasetCatalog.register(name, load)
    metadata = MetadataCatalog.get(name).set(
        image_root=str(files.images),
        thing_classes=names[: len(things)],
        thing_dataset_id_to_contiguous_id=things,
    )
    if files.instances:
        metadata.set(json_file=str(files.instances))
    if files.panoptic:
        metadata.set(
            panoptic_json=str(files.panoptic),
            panoptic_root=str(files.panoptic_masks),
            stuff_classes=names,
            stuff_dataset_id_to_contiguous_id=classes,
            ignore_label=max(255, len(names)),
        )


def _load(files: CocoFiles, classes: dict[int, int], things: dict[int, int]) -> list[Record]:
    path = files.panoptic or files.instances
    assert path is not None
    contents = read_coco_json(path)
    annotations = defaultdict(list)
    for annotation in contents["annotations"]:
        annotations[annotation["image_id"]].append(annotation)

    def numbered(item: Record) -> Record:
        if item["category_id"] not in classes:
            raise InputError(
                f"{path} uses the category {item['category_id']}, but does not list it"
            )
        return {**item, "category_id": classes[item["category_id"]]}

    records = []
    for image in contents["images"]:
        record = {key: image[key] for key in ("height", "width") if key in image}
        record.update(image_id=image["id"], file_name=str(files.images / image["file_name"]))
        own = annotations[image["id"]]
        if files.panoptic is None or files.panoptic_masks is None:
            record["annotations"] = [{**numbered(a), "bbox_mode": BoxMode.XYWH_ABS} for a in own]
        elif own:
            record["pan_seg_file_name"] = str(files.panoptic_masks / own[0]["file_name"])
            record["segments_info"] = [
                {**numbered(segment), "isthing": segment["category_id"] in things}
                for segment in own[0]["segments_info"]
            ]
        else:
            continue  # without a label image, all of it is void
        records.append(record)
    return records
