"""`token-adapter predict`: overlays and COCO-format JSON for photos and videos."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

from token_adapter.cli.arguments import add_config_arguments, load_command, share
from token_adapter.d2.meta_arch import architecture
from token_adapter.d2.models import free_memory
from token_adapter.d2.predict.predictor import Predictor
from token_adapter.d2.predict.run import FOLDERS, PredictionRun, name_files
from token_adapter.errors import InputError
from token_adapter.io.photos import find_photos
from token_adapter.io.writing import Outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True, photos_help="videos are named one by one")
    parser.add_argument("--output", type=Path, default=Path("output/predictions"), metavar="FOLDER")
    parser.add_argument(
        "--threshold",
        type=share,
        help="lowest score of an instance (default: 0.5, or 0.15 for OWL-ViT and SAM)",
    )
    parser.add_argument(
        "--find", metavar="NAME,NAME", help="what OWL-ViT and SAM look for (default: COCO's things)"
    )


def run(args: argparse.Namespace) -> None:
    cfg, named, _, inputs = load_command(args)
    if args.find is not None:
        if not architecture(cfg).open_vocabulary:
            raise InputError("this model's classes are fixed: --find is for OWL-ViT and SAM")
        cfg.MODEL.CLASSES = [word.strip() for word in args.find.split(",") if word.strip()]
        if not cfg.MODEL.CLASSES:
            raise InputError("--find needs names, as in --find 'cat, red ball'")
    sources = name_files(find_photos(named, skip=[args.output / name for name in FOLDERS]))
    predictor, faults = Predictor(cfg), 0
    free_memory(predictor.model).prepare.load_helpers()  # a fault in that is no photo's
    with Outputs(args.output, [*inputs, *(source.path for source in sources)]) as out:
        work = PredictionRun(predictor, args.threshold, out, sources)
        for source in tqdm(sources, unit="file", leave=False):
            try:
                work.predict(source)
            except InputError as error:
                faults += 1
                tqdm.write(f"{'cut short' if source.done else 'skipped'}: {error}", file=sys.stderr)
        count = work.publish()

    photos = sum(len(source.done) for source in sources if not source.is_video)
    frames = sum(len(source.done) for source in sources if source.is_video)
    if work.reused:
        print(f"{work.reused} picture{'s were' if work.reused > 1 else ' was'} done already")
    if photos or frames:
        done = " and ".join(
            f"{n} {kind}{'s' * (n > 1)}" for n, kind in ((photos, "photo"), (frames, "frame")) if n
        )
        instances = f", with {count} instances," if "instances.json" in work.files else ""
        print(f"{done}{instances} written to {args.output}")
    if faults:
        cut = " or cut short" if frames else ""
        raise InputError(f"{faults} of {len(sources)} files were skipped{cut}")
