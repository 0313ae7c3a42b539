"""`token-adapter gpu-check`: are the kernels right on this GPU, and how fast are we beside peers?

It needs only torch, triton and timm.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from token_adapter.cli.arguments import positive_int
from token_adapter.errors import InputError
from token_adapter.files import write_json
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.peers import deformable_passes, swin_passes
from token_adapter.measure.timing import time_in_turns
from token_adapter.ops import deformable, self_check, window_attention
from token_adapter.ops.linear import PRECISIONS

DECODER_QUERIES = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=positive_int, default=1152, help="a multiple of 384")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp16", help="of the timings")
    parser.add_argument("--repeats", type=positive_int, default=30)
    parser.add_argument("--no-compile", action="store_true", help="skip the slow compilations")
    parser.add_argument("--json", type=Path, default=Path("output/gpu_check.json"))


def run(args: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device; on a CPU, use `token-adapter benchmark`")
    check_and_time(args, torch.device("cuda", torch.cuda.current_device()))


def check_and_time(args: argparse.Namespace, device: torch.device) -> None:
    report: dict[str, Any] = {"environment": describe_environment(device), "kernels": []}
    print(
        f"{report['environment']['hardware']}\n\nKernels against PyTorch (largest relative error)"
    )
    for name, dtype, check in _kernel_checks(device):
        error = check()
        passed = error <= self_check.TOLERANCES[dtype]
        report["kernels"].append({"kernel": name, "error": error, "passed": passed})
        print(f"  {name:52}{error:9.1e}  {'ok' if passed else 'FAILED'}")

    dtype = PRECISIONS[args.precision]
    races = {
        f"Swin-L at {args.size} x {args.size}": partial(
            swin_passes, args.size, dtype, device, not args.no_compile
        ),
        "Deformable attention, encoder": partial(deformable_passes, None, dtype, device),
        "Deformable attention, decoder": partial(deformable_passes, DECODER_QUERIES, dtype, device),
    }
    for title, build in races.items():
        latencies = time_in_turns(build(), args.repeats, warm_up=min(5, args.repeats))
        report[title] = {name: latency._asdict() for name, latency in latencies.items()}
        first = next(iter(latencies.values())).median
        print(f"\n{title}, {args.precision}, batch 1 (median ms, range, speed-up over the first)")
        for name, seconds in latencies.items():
            median, fastest, slowest = (1000 * value for value in seconds)
            spread = f"{fastest:.2f} to {slowest:.2f}"
            print(f"  {name:42}{median:9.2f}{spread:>22}{first / seconds.median:7.2f}x")
        write_json(args.json, report)
    print(f"\nSaved {args.json}")
    if not all(kernel["passed"] for kernel in report["kernels"]):
        raise InputError("a kernel disagrees with PyTorch: set MODEL.OPS pytorch, and report it")


def _kernel_checks(device: torch.device) -> Iterator[tuple[str, torch.dtype, Callable[[], float]]]:
    for precision, dtype in PRECISIONS.items():
        check = partial(self_check.deviation, window_attention.probe_kernel, dtype, device, 2, 32)
        for window in ((12, 12), (8, 8), (7, 7), (5, 5), (8, 12)):
            for grouped in (False, True):
                name = f"window attention {window[0]} x {window[1]}{', grouped' * grouped}"
                yield f"{name}, {precision}", dtype, partial(check, window, False, grouped)
        check = partial(self_check.deviation, deformable.probe_kernel, dtype, device, 8, 32, 5, 4)
        for many in (False, True):
            name = f"deformable attention, {'many' if many else 'few'} queries, {precision}"
            yield name, dtype, partial(check, many)
