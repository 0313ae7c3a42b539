"""`token-adapter gpu-check`: are the answers right on this GPU, and how fast are we beside peers?

But for its evaluation, it needs only torch, triton and timm.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from token_adapter.cli.arguments import image_size, positive_int
from token_adapter.errors import InputError
from token_adapter.io.writing import output_file
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.timer import time_in_turns
from token_adapter.ops import deformable, norms, self_check, window_attention
from token_adapter.ops.precision import PRECISIONS
from token_adapter.projects.maskdino import timed

EVALUATED_CONFIG = "sample/panoptic"
DECODER_QUERIES = 300
COCO_SIZE = 800, 1216
FLOATS = {name: dtype for name, dtype in PRECISIONS.items() if dtype.is_floating_point}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=positive_int, default=1152, help="a multiple of 384")
    parser.add_argument(
        "--network-size", type=image_size, default=COCO_SIZE, help="N or HxW, for all of MaskDINO"
    )
    parser.add_argument("--precision", choices=FLOATS, default="fp16", help="of the parts' timings")
    parser.add_argument("--repeats", type=positive_int, default=30)
    parser.add_argument("--no-compile", action="store_true", help="skip the slow compilations")
    parser.add_argument("--json", type=Path, default=Path("output/gpu_check.json"))


def run(args: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device; on a CPU, use `token-adapter benchmark`")
    check_and_time(args, torch.device("cuda", torch.cuda.current_device()))


def check_and_time(args: argparse.Namespace, device: torch.device) -> None:
    timed.check_size(args.size)
    report = _Report(args.json, device)
    print(f"{report.values['environment']['hardware']}\n")
    _check_kernels(report, device)
    _check_evaluation(report, device)

    dtype, compiles = PRECISIONS[args.precision], not args.no_compile
    height, width = size = args.network_size
    races = {
        f"MaskDINO at {height} x {width}": partial(_network_passes, report, size, device, compiles),
        f"Swin-L at {args.size} x {args.size}": partial(
            timed.swin_passes, args.size, args.precision, device, compiles
        ),
        "Deformable attention, encoder": partial(timed.deformable_passes, None, dtype, device),
        "Deformable attention, decoder": partial(
            timed.deformable_passes, DECODER_QUERIES, dtype, device
        ),
    }
    for index, (title, build) in enumerate(races.items()):
        precision = f", {args.precision}" if index else ""
        print(f"\n{title}{precision}, batch 1 (median ms, range, speed-up over the first)")
        with report.step(title):
            _race(report, title, build(), args.repeats)
    print(f"\nSaved {args.json}")
    if not all(kernel["passed"] for kernel in report.values["kernels"]):
        raise InputError("a kernel fails its check: set MODEL.OPS pytorch, and report it")
    if not report.values.get("evaluation", {}).get("passed", True):
        raise InputError("an evaluation on this GPU differs from the CPU's: please report it")
    if report.failures:
        raise InputError(f"could not run {'; '.join(report.failures)}: see {args.json}")


class _Report:
    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self.outputs = path, output_file(path)
        self.failures = dict[str, str]()
        self.values: dict[str, Any] = {"environment": describe_environment(device), "kernels": []}
        self.save()

    def save(self) -> None:
        self.outputs.write_json(self.path.name, {**self.values, "failures": self.failures})

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record a failure and go on. The file is up to date after each step."""
        try:
            yield
        except Exception as failure:  # a compiler or a driver can fail in any way
            self.failures[name] = repr(failure)
            print(f"  {name}: FAILED, {repr(failure)[:200]}")
        self.save()


def _check_kernels(report: _Report, device: torch.device) -> None:
    print("Kernels against PyTorch (largest relative error)")
    for name, dtype, check in _kernel_checks(device):
        row: dict[str, Any] = {"kernel": name, "error": None, "passed": False}
        report.values["kernels"].append(row)
        with report.step(name):
            error = check()
            row.update(error=error, passed=error <= self_check.TOLERANCES[dtype])
            print(f"  {name:52}{error:9.1e}  {'ok' if row['passed'] else 'FAILED'}")


def _check_evaluation(report: _Report, device: torch.device) -> None:
    if find_spec("detectron2") is None:
        print("\nNo evaluation was checked: that needs Detectron2")
        return
    print(f"\nAn evaluation of {EVALUATED_CONFIG}, beside the CPU's")
    with report.step("evaluation"):
        from token_adapter.d2.study.device_check import check_evaluation

        check = report.values["evaluation"] = check_evaluation(EVALUATED_CONFIG, str(device))
        for name, score in check["scores"].items():
            print(f"  {name:52}{score:9.2f}{check['cpu_scores'][name]:9.2f}")
        verdict = "ok" if check["passed"] else "FAILED"
        print(f"  {'lowest agreement of an image':52}{check['lowest_agreement']:9.3f}  {verdict}")


def _kernel_checks(device: torch.device) -> Iterator[tuple[str, torch.dtype, Callable[[], float]]]:
    for precision, dtype in FLOATS.items():
        check = partial(self_check.deviation, window_attention.probe_kernel, dtype, device, 2, 32)
        for window in ((12, 12), (8, 8), (7, 7), (5, 5), (8, 12)):
            for grouped in (False, True):
                name = f"{'grouped ' if grouped else ''}window attention {window[0]} x {window[1]}"
                yield f"{name}, {precision}", dtype, partial(check, window, False, grouped)
        check = partial(self_check.deviation, deformable.probe_kernel, dtype, device, 8, 32, 5, 4)
        for many in (False, True):
            name = f"deformable attention, {'many' if many else 'few'} queries, {precision}"
            yield name, dtype, partial(check, many)
        check = partial(self_check.deviation, norms.probe_kernel, dtype, device, 192, dtype)
        yield f"layer norm, {precision}", dtype, check


def _network_passes(
    report: _Report, size: tuple[int, int], device: torch.device, compiles: bool
) -> timed.Passes:
    network, images = timed.random_network(device), torch.randn(1, 3, *size, device=device)
    passes = {}
    for name, build in timed.BUILDS.items():
        if compiles or not build.compiled:
            with report.step(name):
                passes[name] = build.one_pass(network, images)
    return passes


def _race(report: _Report, title: str, passes: timed.Passes, repeats: int) -> None:
    working = {}
    for name, one_pass in passes.items():
        with report.step(f"{title}, {name}"):
            time_in_turns({name: one_pass}, 1, warm_up=0)
            working[name] = one_pass
    latencies = time_in_turns(working, repeats, warm_up=min(5, repeats))
    report.values[title] = {name: latency._asdict() for name, latency in latencies.items()}
    for name, seconds in latencies.items():
        median, fastest, slowest = (1000 * value for value in seconds)
        spread = f"{fastest:.2f} to {slowest:.2f}"
        speed_up = next(iter(latencies.values())).median / seconds.median
        print(f"  {name:42}{median:9.2f}{spread:>22}{speed_up:7.2f}x")
