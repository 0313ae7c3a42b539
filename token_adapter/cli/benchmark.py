"""`token-adapter benchmark`: latency, FLOPs and memory, unreduced beside reduced."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from token_adapter.cli.arguments import add_config_arguments, image_size, positive_int
from token_adapter.cli.console import print_table
from token_adapter.d2 import attach, load_config
from token_adapter.d2.models import build_untrained
from token_adapter.files import write_json
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.flops import count_gflops
from token_adapter.measure.profile import profile_pass
from token_adapter.measure.timing import time_in_turns
from token_adapter.modeling.hook import describe_reduction, without_reduction
from token_adapter.modeling.meta_arch import architecture

NOTICEABLE_SPEED_UP = 1.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, default="coco/instance/swin_large_stage3_lb15_lm3")
    parser.add_argument(
        "--scope", choices=["backbone", "model"], help="default: as the paper measures"
    )
    parser.add_argument("--size", type=image_size, help="N or HxW; default: as the paper measures")
    parser.add_argument("--batch", type=positive_int, default=1)
    parser.add_argument("--warm-up", type=positive_int, help="untimed passes (CPU: 1, GPU: 10)")
    parser.add_argument("--repeats", type=positive_int, help="timed passes (CPU: 5, GPU: 50)")
    parser.add_argument("--json", type=Path, help="default: OUTPUT_DIR/benchmark.json")


def run(args: argparse.Namespace) -> None:
    cfg = load_config(args.config_file, args.opts)
    scope, side = architecture(cfg).benchmarked(cfg)
    args.scope, args.size = args.scope or scope, args.size or (side, side)
    on_cpu = cfg.MODEL.DEVICE == "cpu"
    report = {
        "config": args.config_file,
        "scope": args.scope,
        "size": args.size,
        "batch": args.batch,
        "precision": cfg.MODEL.PRECISION,
        "warm_up": args.warm_up or (1 if on_cpu else 10),
        "repeats": args.repeats or (5 if on_cpu else 50),
    }
    report["results"] = results = _measure(cfg, report)
    report["environment"] = environment = describe_environment(cfg.MODEL.DEVICE)
    path = args.json or Path(cfg.OUTPUT_DIR, "benchmark.json")
    write_json(path, report)

    print(
        f"{args.scope}, {args.batch} x {args.size[0]} x {args.size[1]}, {cfg.MODEL.PRECISION}, "
        f"random weights, {report['repeats']} passes, on {environment['hardware']}"
    )
    print_table([_row(result) for result in results])
    print(*_verdict(results), f"Saved {path}", sep="\n")


def _measure(cfg: CfgNode, plan: dict[str, Any]) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    model: Any = build_untrained(cfg)
    pictures = torch.randint(256, (plan["batch"], 3, *plan["size"]), dtype=torch.uint8)
    inputs = [{"image": picture} for picture in pictures]
    images = model.preprocess(inputs).tensor
    whole = plan["scope"] == "model"
    network = model.network() if whole else model.backbone
    one_pass: Callable[[], object] = partial(model, inputs) if whole else partial(network, images)

    def with_setting(setting: CfgNode) -> None:
        attach(model, setting)
        one_pass()

    settings = {describe_reduction(setting): setting for setting in (without_reduction(cfg), cfg)}
    passes = {name: partial(with_setting, setting) for name, setting in settings.items()}
    latencies = time_in_turns(passes, plan["repeats"], plan["warm_up"])
    results = []
    for name, latency in latencies.items():
        profile = profile_pass(network, passes[name])
        results.append(
            {
                "setting": name,
                "seconds": latency._asdict(),
                "images_per_second": plan["batch"] / latency.median,
                "speed_up": latencies["unreduced"].median / latency.median,
                "gflops_per_image": count_gflops(network, images[:1]),
                **profile._asdict(),
            }
        )
    return results


def _row(result: dict[str, Any]) -> dict[str, Any]:
    seconds = result["seconds"]
    return {
        "setting": result["setting"],
        "median ms": 1000 * seconds["median"],
        "range ms": f"{1000 * seconds['fastest']:.1f} to {1000 * seconds['slowest']:.1f}",
        "im/s": result["images_per_second"],
        "speed-up": result["speed_up"],
        "GFLOPs": result["gflops_per_image"],
        "peak MB": round(result["peak_bytes"] / 1e6),
        "overhead %": 100 * result["reduction_share"],
    }


def _verdict(results: list[dict[str, Any]]) -> list[str]:
    if len(results) == 1:
        return ["This config reduces nothing. Set MODEL.TOKEN_ADAPTER.L_M to compare."]
    unreduced, reduced = results
    if reduced["speed_up"] < NOTICEABLE_SPEED_UP or (
        reduced["gflops_per_image"] >= unreduced["gflops_per_image"]
    ):
        return ["Reduction gains nothing here. Try more blocks, higher ratios or a larger input."]
    if reduced["seconds"]["median"] >= unreduced["seconds"]["fastest"]:
        return ["The gain is within the spread of the timings. Try more --repeats."]
    return []
