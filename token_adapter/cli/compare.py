"""`token-adapter compare`: the measured speed of several settings, beside their damage."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluators
from tqdm import tqdm

from token_adapter.cli.arguments import add_config_arguments, load_command_config
from token_adapter.cli.console import format_table, headline_metrics, logging_to
from token_adapter.cli.photo_inputs import PhotoInputs, add_photo_arguments
from token_adapter.d2.data.datasets import build_test_loader
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.models import load_model_or_backbone
from token_adapter.d2.study.settings import Setting, parse_setting, usual_settings, with_baselines
from token_adapter.errors import InputError
from token_adapter.files import write_json, write_text
from token_adapter.measure.environment import describe_environment
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.study.plot import plot_trade_off
from token_adapter.study.trial import Trial

_PLOTTED = ("mask AP", "PQ", "mIoU", "feature error")  # the first of these that there is


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, photos=True, photos_help="without any, DATASETS.TEST is scored")
    add_photo_arguments(parser, limit=None)
    parser.add_argument(
        "--setting",
        action="append",
        default=[],
        help="such as METHOD=adaptive,L_B=9,L_M=9,R=0.3 or SCALE=0.8; may be repeated",
    )
    parser.add_argument(
        "--statistics", type=Path, metavar="FOLDER", help="photos that standardise the features"
    )
    parser.add_argument("--output", type=Path, default=Path("output/compare"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, sources = load_command_config(args, needs_photos=False)
    chosen = [parse_setting(cfg, text) for text in args.setting]
    whole_model = bool(cfg.MODEL.WEIGHTS) and args.scope == "model"
    if not sources and not (whole_model and cfg.DATASETS.TEST):
        raise InputError("name photos: scoring a dataset needs a whole model and DATASETS.TEST")
    with logging_to(args.output / "log.txt"):
        if sources:
            photos = PhotoInputs(sources, args.limit, args.size)
            population = PhotoInputs([args.statistics] if args.statistics else [], None, args.size)
        else:
            cfg.TEST.MAX_IMAGES = args.limit or cfg.TEST.MAX_IMAGES
            Evaluation(cfg, cfg.DATASETS.TEST[0])  # checks the dataset before the model loads
        model = load_model_or_backbone(cfg)
        settings = with_baselines(cfg, chosen or usual_settings(cfg, model))
        if sources:
            trial = Trial(model, settings, whole_model)
            results = trial.without_labels(photos.items(model), population.items(model))
        else:
            results = _score(cfg, model, settings)

    rows = [_row(result) for result in results]
    environment = describe_environment(cfg.MODEL.DEVICE)
    scope = "model" if whole_model else "backbone"
    report = {"scope": scope, "precision": cfg.MODEL.PRECISION, "environment": environment}
    write_json(args.output / "compare.json", report | {"results": results})
    write_text(args.output / "compare.md", format_table(rows) + "\n")
    quality = next(name for name in _PLOTTED if name in rows[0])
    pairs = zip(results, rows, strict=True)
    points = [(result["family"], result["speed_up"], row[quality]) for result, row in pairs]
    plot_trade_off(points, quality, args.output / "compare.png")
    print(f"{scope}, {cfg.MODEL.PRECISION}, on {environment['hardware']}\n\n{format_table(rows)}\n")
    print(f"Saved compare.md, compare.json and compare.png in {args.output}")


def _score(cfg: CfgNode, model: MetaArch, settings: list[Setting]) -> list[dict[str, Any]]:
    evaluations = [Evaluation(cfg, cfg.DATASETS.TEST[0]) for _ in settings]
    loader = build_test_loader(cfg, evaluations[0].records)
    items = (item for (item,) in tqdm(loader, unit="image", leave=False))
    evaluators = [DatasetEvaluators(evaluation.evaluators) for evaluation in evaluations]
    return Trial(model, settings, whole_model=True).with_labels(items, evaluators)


def _row(result: dict[str, Any]) -> dict[str, Any]:
    row = {
        "setting": result["setting"],
        "ms": round(1000 * result["seconds"]),
        "speed-up": result["speed_up"],
        **headline_metrics(result),
    }
    if "feature_error" in result:
        row["feature error"] = result["feature_error"]
    if "agreement" in result:
        row["agreement %"] = 100 * result["agreement"]
    return row
