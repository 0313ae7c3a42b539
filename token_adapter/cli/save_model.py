"""`token-adapter save-model`: a config and its checkpoint as one folder that travels."""

from __future__ import annotations

import argparse
from pathlib import Path

from token_adapter.cli.arguments import add_config_arguments, load_command
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.model_folder import check_model_folder, save_model_folder
from token_adapter.d2.modeling.verdict import describe_verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("output/model"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, _, _, inputs = load_command(args, is_final=True)
    check_model_folder(args.output, inputs)
    model = load_model(cfg)
    save_model_folder(model, cfg, args.output)
    print(describe_verdict(cfg, model))
    print(f"Saved {args.output}. Every command takes it as --config.")
