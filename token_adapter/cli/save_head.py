"""`token-adapter save-head`: keep a trained head without its frozen backbone."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from token_adapter.d2.checkpoint.files import CLASSES_KEY, RECORD_KEY, read_checkpoint
from token_adapter.d2.checkpoint.locating import locate
from token_adapter.d2.modeling.record import BACKBONE, backbone_digest
from token_adapter.errors import InputError
from token_adapter.io.writing import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="from a run with MODEL.BACKBONE.FREEZE_AT 5")
    parser.add_argument("output", type=Path, help="a .safetensors file")


def run(args: argparse.Namespace) -> None:
    path = locate(args.checkpoint, "checkpoint")
    outputs, contents = output_file(args.output, [path]), read_checkpoint(path)
    if args.output.suffix != ".safetensors":
        raise InputError(f"name a .safetensors file for the head, not {args.output}")
    weights = contents["model"]
    # The format holds a tensor once, and loading needs only one of its names.
    distinct = {tensor.data_ptr(): key for key, tensor in weights.items()}
    head = {
        key: weights[key].clone() for key in distinct.values() if not key.startswith("backbone.")
    }
    if _trained_values(contents) > sum(tensor.numel() for tensor in head.values()):
        raise InputError(
            f"the backbone of {path} was trained too, and would be lost: use save-model"
        )
    record = {**contents.get(RECORD_KEY, {}), BACKBONE: backbone_digest(weights)}
    metadata = {
        RECORD_KEY: json.dumps(record),
        CLASSES_KEY: json.dumps(contents.get(CLASSES_KEY, [])),
    }
    outputs.write_bytes(args.output.name, safetensors.torch.save(head, metadata))
    print(f"Saved {args.output} ({args.output.stat().st_size / 1e6:.1f} MB)")


def _trained_values(contents: Mapping[str, Any]) -> int:
    """Count the values that the optimiser, if the checkpoint has one, has taken steps on."""
    optimizer = contents.get("trainer", {}).get("_trainer", {}).get("optimizer", {})
    states = optimizer.get("state", {}).values()
    moments = (state.get("exp_avg", state.get("momentum_buffer")) for state in states)
    return sum(moment.numel() for moment in moments if moment is not None)
