"""`token-adapter predict`: overlays and COCO-format JSON for photos."""

from __future__ import annotations

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path

from tqdm import tqdm

from token_adapter.cli.arguments import add_config_arguments, load_command_config, share
from token_adapter.d2 import load_model
from token_adapter.d2.config.loading import predicted_tasks
from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.predictions import annotate, categories_of
from token_adapter.errors import InputError
from token_adapter.files import write_json
from token_adapter.label_images import segment_id_image
from token_adapter.photos import find_photos, read_photo
from token_adapter.pictures.overlay import Overlay
from token_adapter.pictures.sheet import save_picture

_FILES = {"instance": "instances.json", "panoptic": "panoptic.json", "semantic": "semantic.json"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True)
    parser.add_argument("--output", type=Path, default=Path("output/predictions"), metavar="FOLDER")
    parser.add_argument(
        "--threshold", type=share, default=0.5, help="lowest score of an instance (default: 0.5)"
    )


def run(args: argparse.Namespace) -> None:
    cfg, sources = load_command_config(args)
    photos = find_photos(sources, skip=[args.output / "overlays", args.output / "panoptic"])
    model, categories = load_model(cfg), categories_of(cfg)
    stems = Counter(path.stem.lower() for path in photos)
    images: list[Record] = []
    annotations: dict[str, list[Record]] = defaultdict(list)

    def predict(number: int, path: Path) -> None:
        photo = read_photo(path)
        name = path.stem if stems[path.stem.lower()] == 1 else f"{path.stem}.{number}"
        found = model.find(model.prepare(photo), args.threshold)
        result = annotate(found, Overlay(photo), categories)
        save_picture(result.overlay.draw(), args.output / "overlays" / f"{name}.jpg")
        if found.panoptic is not None:
            ids = segment_id_image(found.panoptic[0].cpu().numpy())
            save_picture(ids, args.output / "panoptic" / f"{name}.png")
            entry = {"file_name": f"{name}.png", "segments_info": result.segments}
            annotations["panoptic"].append({"image_id": number, **entry})
        for task, entries in (("instance", result.instances), ("semantic", result.regions)):
            for entry in entries:
                ids_of_entry = {"id": len(annotations[task]) + 1, "image_id": number}
                annotations[task].append(entry | ids_of_entry)
        height, width = photo.shape[:2]
        images.append({"id": number, "file_name": str(path), "height": height, "width": width})

    finished = False
    try:
        for number, path in enumerate(tqdm(photos, unit="photo", leave=False), start=1):
            try:
                predict(number, path)
            except InputError as error:
                tqdm.write(f"skipped: {error}", file=sys.stderr)
        finished = True
    finally:
        # An interrupted run keeps what it has, beside an earlier whole result and not over it.
        for task in predicted_tasks(cfg) if images else []:
            contents = {
                "images": images,
                "annotations": annotations[task],
                "categories": categories,
            }
            name = _FILES[task] if finished else f"interrupted-{_FILES[task]}"
            write_json(args.output / name, {"info": {}, **contents}, indent=None)
    count = len(annotations["instance"])
    instances = f", with {count} instances," if "instance" in predicted_tasks(cfg) else ""
    print(f"{len(images)} photos{instances} written to {args.output}")
    if len(images) < len(photos):
        raise InputError(f"{len(photos) - len(images)} of {len(photos)} files were skipped")
