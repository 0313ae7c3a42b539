"""`token-adapter benchmark`: latency, FLOPs and memory, unreduced beside reduced."""

from __future__ import annotations

import argparse
import resource
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from token_adapter.cli.arguments import add_config_arguments, image_size, load_command, positive_int
from token_adapter.cli.console import print_table
from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.engine.loop import GPU_BATCH
from token_adapter.d2.engine.stand_in import NETWORK_SECONDS, evaluate_stand_in
from token_adapter.d2.modeling.build import build_untrained
from token_adapter.d2.modeling.hook import config_calibration, without_reduction
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError
from token_adapter.io.progress import progress
from token_adapter.io.writing import output_file
from token_adapter.measure.environment import describe_environment
from token_adapter.measure.flops import count_gflops
from token_adapter.measure.profile import profile_pass
from token_adapter.measure.timer import time_in_turns
from token_adapter.measure.traffic import count_traffic
from token_adapter.ops.graphs import without_graphs
from token_adapter.ops.versions import trust_versions
from token_adapter.patch.apply import apply_setting, setting_of
from token_adapter.patch.calibrate import random_calibration
from token_adapter.patch.copies import twin
from token_adapter.setting import UNREDUCED, Setting

NOTICEABLE_SPEED_UP = 1.02
CALIBRATION_SIDE = 256
EVALUATED_IMAGES = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, default="coco/instance/swin_large_stage3_lb15_lm3")
    parser.add_argument(
        "--scope",
        choices=["backbone", "model", "evaluation"],
        help="default: as the paper measures. evaluation is the whole loop, around a stand-in",
    )
    parser.add_argument("--size", type=image_size, help="N or HxW; default: as the paper measures")
    parser.add_argument(
        "--batch", type=positive_int, help="default: 1; in an evaluation, as on a GPU"
    )
    parser.add_argument("--warm-up", type=positive_int, help="untimed passes (CPU: 1, GPU: 10)")
    parser.add_argument(
        "--repeats",
        type=positive_int,
        help=f"timed passes (CPU: 5, GPU: 50), or an evaluation's images ({EVALUATED_IMAGES})",
    )
    parser.add_argument(
        "--count",
        action="store_true",
        help="count a GPU's kernel launches and bytes moved instead of timing; needs no GPU",
    )
    parser.add_argument("--json", type=Path, help="default: OUTPUT_DIR/benchmark.json")


def run(args: argparse.Namespace) -> None:
    cfg, _, _, inputs = load_command(args)
    path = args.json or Path(cfg.OUTPUT_DIR, "benchmark.json")
    outputs = output_file(path, inputs)
    if args.scope == "evaluation":
        outputs.write_json(path.name, _time_evaluation(cfg, args))
        print(f"Saved {path}")
        return
    args.batch = args.batch or 1
    if args.count:
        cfg = _for_counting(cfg)
    scope, side = architecture(cfg).benchmarked(cfg)
    args.scope, args.size = args.scope or scope, args.size or (side, side)
    report = {
        "config": args.config_file,
        "scope": args.scope,
        "size": args.size,
        "batch": args.batch,
        "precision": cfg.MODEL.PRECISION,
        "weights": cfg.MODEL.WEIGHTS if architecture(cfg).loads_own_weights else "random",
    }
    passes = _passes(cfg, report)
    if args.count:
        results = [_count(name, variant) for name, variant in passes.items()]
    else:
        on_cpu = cfg.MODEL.DEVICE == "cpu"
        report["warm_up"] = args.warm_up or (1 if on_cpu else 10)
        report["repeats"] = args.repeats or (5 if on_cpu else 50)
        results = _time(passes, report)
    report["results"] = results
    report["environment"] = environment = describe_environment(cfg.MODEL.DEVICE)
    outputs.write_json(path.name, report)

    shape = " x ".join(map(str, (args.batch, *report["padded_size"])))
    title = f"{args.scope}, {shape}, {cfg.MODEL.PRECISION}, {report['weights']} weights"
    if args.count:
        print(f"{title}, counted for a GPU that neither compiles nor replays graphs")
        print_table([_counted_row(result) for result in results])
    else:
        print(f"{title}, {report['repeats']} passes, on {environment['hardware']}")
        print_table([_row(result) for result in results])
        for line in _verdict(results):
            print(line)
    print(f"Saved {path}")


def _time_evaluation(cfg: CfgNode, args: argparse.Namespace) -> dict[str, Any]:
    if args.count or args.size or args.warm_up:
        raise InputError("--count, --size and --warm-up are not for --scope evaluation")
    batch = args.batch or cfg.TEST.IMS_PER_BATCH or GPU_BATCH
    images = args.repeats or cfg.TEST.MAX_IMAGES or EVALUATED_IMAGES
    with TemporaryDirectory() as folder:
        results = evaluate_stand_in(
            with_overrides(cfg, {"TEST.IMS_PER_BATCH": batch}), images, Path(folder)
        )
    report = {"config": args.config_file, "scope": args.scope, "images": images, "batch": batch}
    report |= {
        key: results[key] for key in ("images_per_second", "seconds_per_image", "environment")
    }
    unit = 1 if sys.platform == "darwin" else 1024
    report["peak_bytes"] = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    hardware, seconds = report["environment"]["hardware"], report["seconds_per_image"]
    print(f"evaluation around a network that waits {1000 * NETWORK_SECONDS:g} ms, on {hardware}")
    row = {"images": images, "batch": batch, "im/s": report["images_per_second"]}
    row |= {f"{part} ms": 1000 * seconds[part] for part in ("wall", "scoring")}
    print_table([row | {"peak MB": round(report["peak_bytes"] / 1e6)}])
    return report


class _Pass(NamedTuple):
    """The model in one setting."""

    network: nn.Module  # what is counted
    images: Tensor
    one_pass: Callable[[], object]  # what is timed


def _for_counting(cfg: CfgNode) -> CfgNode:
    if cfg.MODEL.PRECISION == "int8":
        raise InputError("--count is for GPUs, and int8 for CPUs: set MODEL.PRECISION fp16")
    cfg = cfg.clone()
    cfg.MODEL.update(DEVICE="cpu", COMPILE=False, CUDA_GRAPHS=False)
    return cfg


def _passes(cfg: CfgNode, report: dict[str, Any]) -> dict[str, _Pass]:
    """Give each setting its own modules, so that no timed pass has to switch or compile again."""
    torch.manual_seed(0)
    model: Any = build_untrained(without_reduction(cfg))
    trust_versions(model)
    pictures = torch.randint(256, (report["batch"], 3, *report["size"]), dtype=torch.uint8)
    inputs = [model.prepare.at_test_scale({"image": picture}) for picture in pictures]
    images = model.preprocess(inputs).tensor
    report["padded_size"] = list(images.shape[2:])
    unreduced, report["calibration"] = setting_of(model), cfg.MODEL.CALIBRATION
    setting = replace(Setting.from_config(cfg), every_block=unreduced.every_block)
    calibration = config_calibration(cfg)
    if setting.needs_calibration and calibration is None:
        print("No MODEL.CALIBRATION: calibrating on a random input, which is good for timing only.")
        small = model.preprocess([{"image": pictures[0, :, :CALIBRATION_SIDE, :CALIBRATION_SIDE]}])
        one_pass, stages = (
            partial(model.network(), small.tensor),
            {span.stage for span in setting.spans},
        )
        with without_graphs():
            calibration = random_calibration(model, one_pass, stages)
        report["calibration"] = "random"
    models = {UNREDUCED: apply_setting(model, unreduced, calibration)}
    if setting.reduces:
        models[setting.reduction] = apply_setting(twin(model), setting, calibration)
    return {
        name: _Pass(variant.network(), images, partial(variant, inputs))
        if report["scope"] == "model"
        else _Pass(variant.backbone, images, partial(variant.backbone, images))
        for name, variant in models.items()
    }


def _count(name: str, variant: _Pass) -> dict[str, Any]:
    return {"setting": name, **count_traffic(variant.network, variant.images)._asdict()}


def _time(passes: dict[str, _Pass], plan: dict[str, Any]) -> list[dict[str, Any]]:
    runs = {name: variant.one_pass for name, variant in passes.items()}
    shown = partial(progress, desc="timing", unit="pass", leave=False)
    latencies = time_in_turns(runs, plan["repeats"], plan["warm_up"], shown)
    results = []
    for name, (network, images, one_pass) in passes.items():
        latency = latencies[name]
        with without_graphs():  # a graph hides the reduction's share, and its own memory
            profile = profile_pass(network, one_pass)
        results.append(
            {
                "setting": name,
                "seconds": latency._asdict(),
                "images_per_second": plan["batch"] / latency.median,
                "speed_up": latencies[UNREDUCED].median / latency.median,
                "gflops_per_image": count_gflops(network, images[:1]),
                **profile._asdict(),
            }
        )
    return results


def _counted_row(result: dict[str, Any]) -> dict[str, Any]:
    moved = result["bytes_moved"] / 1e9
    return {"setting": result["setting"], "launches": result["launches"], "GB moved": moved}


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
