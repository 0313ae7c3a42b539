"""Registering and reading any dataset in COCO's instance or panoptic format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from token_adapter.d2.data.classes import match_classes, sorted_classes
from token_adapter.d2.data.coco_json import Record, by_plain_id, plain_id
from token_adapter.d2.data.coco_labels import read_instance_labels, read_panoptic_labels
from token_adapter.d2.data.lvis import class_lists
from token_adapter.d2.data.metadata import dataset_classes
from token_adapter.errors import InputError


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
    *,
    order: str = "things_first",
) -> None:
    """Number the classes by id, in one of `CLASS_ORDERS`. `prepare` runs before files are read."""

    def load() -> list[Record]:
        prepare()
        return panoptic_records(name) if files.panoptic else instance_records(name)

    classes = sorted_classes(categories, order)
    if not files.panoptic and order == "id":
        classes = [{**category, "isthing": 1} for category in classes]
    things = {c["id"]: index for index, c in enumerate(classes) if c["isthing"]}
    metadata = register_anew(name, load).set(
        image_root=str(files.images),
        thing_classes=[category["name"] for category in classes if category["isthing"]],
        thing_dataset_id_to_contiguous_id=things,
    )
    if files.instances:
        metadata.set(json_file=str(files.instances))
    if files.panoptic:
        metadata.set(
            panoptic_json=str(files.panoptic),
            panoptic_root=str(files.panoptic_masks),
            stuff_classes=[category["name"] for category in classes],
            stuff_dataset_id_to_contiguous_id={c["id"]: index for index, c in enumerate(classes)},
            ignore_label=max(255, len(classes)),
        )


def register_anew(name: str, load: Callable[[], list[Record]]) -> Any:
    """Replace any dataset of that name, and return the empty metadata."""
    DatasetCatalog.pop(name, None)
    MetadataCatalog.pop(name, None)
    DatasetCatalog.register(name, load)
    return MetadataCatalog.get(name)


def instance_records(name: str) -> list[Record]:
    """Read the `json_file` of a dataset's metadata."""
    metadata = MetadataCatalog.get(name)
    contents = read_instance_labels(metadata.json_file)
    indices = _renumber(contents["annotations"], contents, name, metadata.json_file)
    records = _image_records(contents, Path(metadata.get("image_root", "")))
    for image in contents["images"]:
        records[image["id"]].update(class_lists(image, indices), annotations=[])
    for annotation in contents["annotations"]:
        annotation["bbox_mode"] = BoxMode.XYWH_ABS
        records[annotation["image_id"]]["annotations"].append(annotation)
    return list(records.values())


def panoptic_records(name: str) -> list[Record]:
    """Read its `panoptic_json`, in the order of the label images, as Detectron2 does."""
    metadata, classes = MetadataCatalog.get(name), dataset_classes(name)
    contents = read_panoptic_labels(metadata.panoptic_json)
    records = _image_records(contents, Path(metadata.image_root))
    segments = [segment for entry in contents["annotations"] for segment in entry["segments_info"]]
    _renumber(segments, contents, name, metadata.panoptic_json)
    for segment in segments:
        segment["isthing"] = bool(classes[segment["category_id"]]["isthing"])
    for entry in contents["annotations"]:
        records[entry["image_id"]].update(
            pan_seg_file_name=str(Path(metadata.panoptic_root, entry["file_name"])),
            segments_info=entry["segments_info"],
        )
    return [records[entry["image_id"]] for entry in contents["annotations"]] or [*records.values()]


def _image_records(contents: Record, folder: Path) -> dict[Any, Record]:
    return {
        image["id"]: {key: image[key] for key in ("height", "width") if key in image}
        | {"image_id": image["id"], "file_name": str(_photo(image, folder))}
        for image in contents["images"]
    }


def _photo(image: Record, folder: Path) -> Path:
    paths = [folder / name for name in (image["file_name"], *image.get("other_names", ()))]
    return next((path for path in paths if len(paths) == 1 or path.is_file()), paths[0])


def _renumber(labels: list[Record], contents: Record, dataset: str, path: str) -> dict[Any, int]:
    """Replace the file's category ids by indices into the dataset's classes. Returns that map."""
    classes = dataset_classes(dataset)
    in_file = sorted_classes(contents["categories"], "things_first")
    indices = {in_file[i]["id"]: index for i, index in match_classes(in_file, classes).items()}
    ids = [plain_id(category["id"]) for category in classes]
    thing_ids = {plain_id(category["id"]) for category in classes if category["isthing"]}
    is_renamed = len(indices) < len(in_file) and {*by_plain_id(in_file)} in ({*ids}, thing_ids)
    if is_renamed and not MetadataCatalog.get(dataset).get("origin"):  # Detectron2 links by id
        indices = {category["id"]: ids.index(plain_id(category["id"])) for category in in_file}
    for label in labels:
        if label["category_id"] not in indices:
            name = next(c["name"] for c in in_file if c["id"] == label["category_id"])
            raise InputError(
                f"{path} has labels of {name!r}, which the dataset's panoptic file or metadata "
                "does not name: give the class one name in both"
            )
        label["category_id"] = indices[label["category_id"]]
        if "bbox" in label and not classes[label["category_id"]]["isthing"]:
            name = classes[label["category_id"]]["name"]
            raise InputError(f"{path}: annotation {label['id']} is of {name!r}, which is no thing")
    return indices
