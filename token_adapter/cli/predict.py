"""`token-adapter predict`: overlays and COCO-format JSON for photos and videos."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_config_arguments, load_command, positive_int, share
from token_adapter.d2.data.classes import model_classes
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.modeling.build import free_memory
from token_adapter.d2.modeling.classes import Classes, plain_name
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.d2.predict.boxes import require_prompted
from token_adapter.d2.predict.labelled_boxes import BoxFile, BoxRun
from token_adapter.d2.predict.results import FOLDERS, name_files
from token_adapter.d2.predict.run import Options, PredictionRun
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
    cfg, named, _, inputs = load_command(args)
    if args.boxes:
        _mask_boxes(cfg, named, [*inputs, args.boxes], args)
        return
    if args.find is not None:
        if not architecture(cfg).open_vocabulary:
            raise InputError(
                "this model's classes are fixed: --find is for OWL-ViT and SAM, and --classes "
                "keeps some of any model's"
            )
        cfg.MODEL.CLASSES = [word.strip() for word in args.find.split(",") if word.strip()]
        if not cfg.MODEL.CLASSES:
            raise InputError("--find needs names, as in --find 'cat, red ball'")
    classes = model_classes(cfg)
    kept = args.classes and _places(args.classes, classes)
    options = Options(args.threshold, kept, args.stride, not args.no_overlays)
    listing = Listing(is_media, "photos or videos", [args.output / name for name in FOLDERS])
    sources = name_files(listing.files(named))
    listing.report()
    if options.has_overlays:  # a missing font is told before the work
        fonts_for("".join(classes[place]["name"] for place in kept or range(len(classes))))
    predictor = Predictor(cfg)
    free_memory(predictor.model).prepare.load_helpers()  # a fault in that is no photo's
    with Outputs(args.output, [*inputs, *(source.path for source in sources)]) as out:
        work = PredictionRun(predictor, options, out, sources)
        work.predict()
        work.publish()
    _summarise(work, args.output)


def _mask_boxes(
    cfg: CfgNode, named: list[Path], inputs: list[Path], args: argparse.Namespace
) -> None:
    require_prompted(cfg)
    if args.find or args.classes or args.threshold is not None or args.stride > 1:
        raise InputError("--boxes takes no --find, --classes, --threshold or --stride")
    listing = Listing(is_media, "photos", [args.output / name for name in FOLDERS])
    labels = BoxFile(args.boxes, listing.files(named))
    if not args.no_overlays:
        fonts_for("".join(category["name"] for category in labels.categories))
    with Outputs(args.output, [*inputs, *labels.boxes]) as out:
        predictor = Predictor(cfg)
        free_memory(predictor.model)
        work = BoxRun(predictor, labels, out, not args.no_overlays)
        work.run()
    _tell_of_earlier(work.reused, work.moved_to)
    replaced = f"; {work.replaced} had another in {args.boxes}" * bool(work.replaced)
    print(f"{work.instances} masks written to {args.output / work.files[0]}{replaced}")
    if missing := labels.wanted - work.instances:
        raise InputError(f"{missing} of {labels.wanted} annotations got no mask, and are as before")


def _tell_of_earlier(reused: int, moved_to: Path | None) -> None:
    if reused:
        print(f"{reused} picture{'s were' if reused > 1 else ' was'} done already")
    if moved_to:
        print(f"The earlier result, which is of other files, moved to {moved_to}")


def _places(lists: Sequence[str], classes: Classes) -> tuple[int, ...]:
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
    return tuple(place for place, name in enumerate(known) if name in wanted)


def _summarise(work: PredictionRun, output: Path) -> None:
    counts = Counter(
        "photo" if picture.number is None else "page" if picture.time is None else "frame"
        for source in work.sources
        for picture in source.done
    )
    _tell_of_earlier(work.reused, work.folder.moved_to)
    if counts:
        done = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items())
        has_instances = "instances.json" in work.folder.files
        instances = f", with {work.folder.instances} instances," if has_instances else ""
        print(f"{done}{instances} written to {output}")
    if faulty := [source for source in work.sources if source.is_faulty]:
        partly = " or are incomplete" * any(source.done for source in faulty)
        raise InputError(f"{len(faulty)} of {len(work.sources)} files were skipped{partly}")
