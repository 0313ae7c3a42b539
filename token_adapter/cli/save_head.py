"""`token-adapter save-head`: keep a trained head without its frozen backbone."""

from __future__ import annotations

import argparse
from pathlib import Path

import safetensors.torch

from token_adapter.d2.checkpoints.files import read_checkpoint
from token_adapter.d2.checkpoints.locating import locate
from token_adapter.io.writing import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="from a run with MODEL.BACKBONE.FREEZE_AT 5")
    parser.add_argument("output", type=Path, help="a .safetensors file")


def run(args: argparse.Namespace) -> None:
    path = locate(args.checkpoint, "checkpoint")
    outputs, weights = output_file(args.output, [path]), read_checkpoint(path)["model"]
    # The format holds a tensor once, and loading needs only one of its names.
    distinct = {tensor.data_ptr(): key for key, tensor in weights.items()}
    head = {
        key: weights[key].clone() for key in distinct.values() if not key.startswith("backbone.")
    }
    outputs.write_bytes(args.output.name, safetensors.torch.save(head))
    print(f"Saved {args.output} ({args.output.stat().st_size / 1e6:.1f} MB)")
