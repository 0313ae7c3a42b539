"""`token-adapter predict`: overlays and COCO-format JSON for photos and videos."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_config_arguments, load_command, positive_int, share
from token_adapter.d2.data.classes import Classes, plain_name
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.engine.prompts import require_prompted
from token_adapter.d2.modeling.build import free_memory
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.d2.predict.folder import FOLDERS, INSTANCES, Picture, ResultFolder
from token_adapter.d2.predict.labelled_boxes import BoxFile
from token_adapter.d2.predict.run import PredictionRun
from token_adapter.errors import InputError
from token_adapter.io.folders import Listing
from token_adapter.io.lettering import fonts_for
from token_adapter.io.media import is_media
from token_adapter.io.writing import Outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True, photos_help="videos count as photos")
    parser.add_argument("--output", type=Path, default=Path("output/predictions"), metavar="FOLDER")
    parser.add_argument(
        "--threshold",
        type=share,
        help="lowest score of an instance (default: 0.5, or 0.15 for OWL-ViT and SAM)",
    )
    parser.add_argument(
        "--find", metavar="NAME,NAME", help="what OWL-ViT and SAM look for (default: COCO's things)"
    )
    parser.add_argument(
        "--classes",
        action="append",
        metavar="NAME,NAME",
        help="keep only these of the model's classes; may be repeated",
    )
    parser.add_argument(
        "--stride", type=positive_int, default=1, metavar="N", help="take every Nth frame of a clip"
    )
    parser.add_argument(
        "--boxes", type=Path, metavar="JSON", help="COCO labels, whose boxes SAM gives their masks"
    )
    parser.add_argument("--no-overlays", action="store_true", help="write the annotations alone")


def run(args: argparse.Namespace) -> None:
    cfg, named, _, inputs = load_command(args, is_final=True)
    if args.boxes:
        require_prompted(cfg)
        if args.find or args.classes or args.threshold is not None or args.stride > 1:
            raise InputError("--boxes takes no --find, --classes, --threshold or --stride")
    if args.find is not None:
        cfg.MODEL.CLASSES = _names_to_find(cfg, args.find)
    listing = Listing(is_media, "photos or videos", [args.output / name for name in FOLDERS])
    paths = listing.files(named)
    listing.report()
    labels = BoxFile(args.boxes, paths) if args.boxes else None
    if labels:
        paths, inputs = list(labels.boxes), [*inputs, args.boxes]
    categories = labels.categories if labels else model_classes(cfg).categories
    kept = args.classes and _class_indices(args.classes, categories)
    if not args.no_overlays:  # a missing font is told before the work
        fonts_for("".join(categories[index]["name"] for index in kept or range(len(categories))))
    predictor = Predictor(cfg)
    free_memory(predictor.model)
    if not labels:
        predictor.model.prepare.load_helpers()  # a fault in that is no photo's
    with Outputs(args.output, [*inputs, *paths]) as outputs:
        has_overlays = not args.no_overlays
        folder = ResultFolder(outputs, paths, predictor.tasks, categories, has_overlays, labels)
        work = PredictionRun(predictor, folder, args.threshold, kept, args.stride)
        work.predict()
        work.publish()
    _summarise(work)


def _names_to_find(cfg: CfgNode, text: str) -> list[str]:
    if not architecture(cfg).open_vocabulary:
        raise InputError(
            "this model's classes are fixed: --find is for OWL-ViT and SAM, and --classes "
            "keeps some of any model's"
        )
    if not (names := [word.strip() for word in text.split(",") if word.strip()]):
        raise InputError("--find needs names, as in --find 'cat, red ball'")
    return names


def _class_indices(lists: Sequence[str], classes: Classes) -> tuple[int, ...]:
    """Find the named classes. A text that is a name as a whole is not split at its commas."""
    known, wanted = [plain_name(category) for category in classes], set()
    for text in lists:
        words = [text] if plain_name({"name": text}) in known else text.split(",")
        wanted |= {plain_name({"name": word}) for word in words} - {""}
    if not wanted:
        raise InputError("--classes needs names, as in --classes 'person, dog'")
    if unknown := sorted(wanted - {*known}):
        near = get_close_matches(unknown[0], known, n=5, cutoff=0)
        raise InputError(
            f"--classes: the model has no {' or '.join(map(repr, unknown))}. "
            f"Its nearest names are {', '.join(map(repr, near))}"
        )
    return tuple(index for index, name in enumerate(known) if name in wanted)


def _summarise(work: PredictionRun) -> None:
    folder, output = work.folder, work.folder.outputs.folder
    if work.reused:
        print(f"{work.reused} picture{'s were' if work.reused > 1 else ' was'} done already")
    if folder.moved_to:
        print(f"The earlier result, which is of other files, moved to {folder.moved_to}")
    if labels := folder.labels:
        replaced = f"; {labels.replaced} had another before" if labels.replaced else ""
        print(f"{folder.instances} masks written to {output / INSTANCES}{replaced}")
        if missing := labels.wanted - folder.instances:
            raise InputError(
                f"{missing} of {labels.wanted} annotations got no mask, and are as before"
            )
    elif pictures := [picture for file in folder.files for picture in file.pictures]:
        counts = Counter(map(_kind_of, pictures))
        done = " and ".join(f"{n} {kind}s" if n > 1 else f"1 {kind}" for kind, n in counts.items())
        instances = (
            f", with {folder.instances} instances," if INSTANCES in folder.json_names else ""
        )
        print(f"{done}{instances} written to {output}")
    if faulty := [file for file in folder.files if str(file.path) in work.skipped.names]:
        partly = " or are incomplete" if any(file.pictures for file in faulty) else ""
        raise InputError(f"{len(faulty)} of {len(folder.files)} files were skipped{partly}")


def _kind_of(picture: Picture) -> str:
    if picture.number is None:
        return "photo"
    return "page" if picture.time is None else "frame"
