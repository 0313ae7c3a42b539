"""The `token-adapter` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from token_adapter.cli.arguments import add_import_argument, import_user_modules
from token_adapter.cli.console import short_errors

COMMANDS = {
    "demo": "evaluate the sample model, unreduced and reduced",
    "predict": "write overlays and COCO-format JSON for photos and videos",
    "visualize": "draw which tokens are merged in a photo",
    "benchmark": "time a config, unreduced beside reduced; needs no data or weights",
    "compare": "measure the speed and the damage of several settings",
    "calibrate": "learn what focus needs from unlabelled photos",
    "tune": "find the fastest setting within a loss of score, or the best at a speed",
    "reproduce": "run the published settings, and print measured beside published",
    "report": "write the paper's table and plots from runs.csv, compare.csv or reproduce.csv",
    "save-model": "write a model folder: weights, class names, setting and calibration",
    "export": "write ONNX: a ready model, the bare network or its backbone",
    "gpu-check": "check the GPU kernels, and time them beside timm and grid_sample",
    "save-head": "keep a trained head without its frozen backbone",
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="token-adapter",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:12}{text}" for name, text in COMMANDS.items()),
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = parser.parse_args(arguments[:1]).command
    with short_errors():
        # Imported late: a command that needs only torch must work without Detectron2.
        if name not in ("gpu-check", "report"):
            import_module("token_adapter.d2")  # says how to get Detectron2
        command = import_module(f"token_adapter.cli.{name.replace('-', '_')}")
        parser = argparse.ArgumentParser(f"token-adapter {name}", description=COMMANDS[name])
        command.add_arguments(parser)
        add_import_argument(parser)
        args = parser.parse_intermixed_args(arguments[1:])
        import_user_modules(args.imports)
        command.run(args)
