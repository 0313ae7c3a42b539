"""`token-adapter save-head`: keep a trained head without its frozen backbone."""

from __future__ import annotations

import argparse
from pathlib import Path

import safetensors.torch

from token_adapter.d2.checkpoints.files import locate, read_checkpoint
from token_adapter.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="from a run with MODEL.BACKBONE.FREEZE_AT 5")
    parser.add_argument("output", type=Path, help="a .safetensors file")


def run(args: argparse.Namespace) -> None:
    weights = read_checkpoint(locate(args.checkpoint, "checkpoint"))["model"]
    # The format holds a tensor once, and loading needs only one of its names.
    distinct = {tensor.data_ptr(): key for key, tensor in weights.items()}
    head = {
        key: weights[key].clone() for key in distinct.values() if not key.startswith("backbone.")
    }
    with replacing(args.output) as scratch:
        safetensors.torch.save_file(head, scratch)
    print(f"Saved {args.output} ({args.output.stat().st_size / 1e6:.1f} MB)")
