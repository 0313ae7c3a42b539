"""`token-adapter save-model`: a config and its checkpoint as one folder that travels."""

from __future__ import annotations

import argparse
from pathlib import Path

from token_adapter.cli.arguments import add_config_arguments, load_command
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.model_folder import check_model_folder, save_model_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("output/model"), metavar="FOLDER")


def run(args: argparse.Namespace) -> None:
    cfg, _, _, inputs = load_command(args)
    check_model_folder(args.output, inputs)
    save_model_folder(load_model(cfg), cfg, args.output)
    print(f"Saved {args.output}. Every command takes it as --config.")
