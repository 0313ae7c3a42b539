"""Our int8 beside ONNX Runtime's and OpenVINO's: Swin-L's time, and a trained Swin-B's error.

    python -m benchmarks.int8_peers FOLDER

The time is the backbone's at 768 x 768, with random weights; the peers run timm's model. The error
is that of `int8_errors`, which says what it needs. This also needs onnxruntime, openvino and nncf.
Importing OpenVINO sends telemetry, unless its package openvino-telemetry is absent.
FOLDER keeps the quantised files, and `--prepare` only writes them.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import nncf
import onnx
import openvino
import timm
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import token_adapter
from benchmarks.int8_errors import Blocks, coco_images, token_error
from benchmarks.saving import save_results
from token_adapter.d2.modeling.tracing import open_session, trace
from token_adapter.measure.timer import time_in_turns
from token_adapter.ops.versions import trust_versions
from token_adapter.projects.maskdino.swin import Swin

SIDE, TURNS, CALIBRATION_PHOTOS = 768, 7, 32
FILES = {
    "Token Adapter's ONNX file": "ours.onnx",
    "ONNX Runtime": "dynamic.onnx",
    "ONNX Runtime, 7 bits per channel": "per_channel.onnx",
    "OpenVINO": "nncf.xml",
}
Run = Callable[[Tensor], Tensor]


def our_swin_large() -> nn.Module:
    model = Swin(192, (2, 2, 18, 2), (6, 12, 24, 48), 12).eval().requires_grad_(False)
    trust_versions(model)  # as the commands do
    return token_adapter.apply(model, precision="int8")


def write_peers(model: nn.Module, calibration: Tensor, folder: Path) -> None:
    """Quantise with each peer's own tool. Only OpenVINO's reads the `calibration` images."""
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "fp32.onnx"
    torch.onnx.export(model, (calibration[:1],), source, input_names=["images"], dynamo=False)
    del model
    dynamic = partial(quantize_dynamic, source, op_types_to_quantize=["MatMul"])
    dynamic(folder / "dynamic.onnx")
    dynamic(folder / "per_channel.onnx", per_channel=True, reduce_range=True)
    images = nncf.Dataset([image.numpy() for image in calibration.split(1)])
    quantised = nncf.quantize(
        openvino.Core().read_model(source), images, model_type=nncf.ModelType.TRANSFORMER
    )
    openvino.save_model(quantised, folder / "nncf.xml", compress_to_fp16=False)


def write_ours(run: Run, image: Tensor, folder: Path) -> None:
    onnx.save(trace(lambda images: [run(images)], {"images": image}), folder / "ours.onnx")


def open_file(path: Path) -> Run:
    if path.suffix == ".xml":
        options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        model = openvino.Core().compile_model(path, "CPU", options)
        return lambda images: torch.from_numpy(model(images.numpy())[0])
    session = open_session(path)
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def with_pauses(turns: Iterable[str]) -> Iterator[str]:
    """A runtime's threads spin on after its pass, which would count against the next runtime."""
    for turn in turns:
        time.sleep(0.3)
        yield turn


def swin_base_errors(folder: Path) -> dict[str, float]:
    blocks, images = Blocks("Swin-B"), coco_images("Swin-B")
    expected = blocks(images)
    write_peers(blocks, coco_images("Swin-B", "train2017", CALIBRATION_PHOTOS), folder)
    token_adapter.apply(blocks.model, precision="int8")
    write_ours(blocks, images[:1], folder)
    runs = {"Token Adapter": blocks} | {name: open_file(folder / FILES[name]) for name in FILES}
    return {
        name: token_error(torch.cat([run(image) for image in images.split(1)]), expected)
        for name, run in runs.items()
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prepare", action="store_true")
    args = parser.parse_args()
    errors_file, large = args.folder / "errors.json", args.folder / "swin_large"
    image = torch.randn(1, 3, SIDE, SIDE)
    if not errors_file.exists():
        errors_file.write_text(json.dumps(swin_base_errors(args.folder / "swin_base")))
    if not (large / "nncf.xml").exists():
        name = "swin_large_patch4_window12_384"
        backbone = timm.create_model(name, img_size=SIDE, num_classes=0, global_pool="")
        write_peers(backbone.eval(), image, large)
    ours = our_swin_large()
    if not (large / "ours.onnx").exists():
        write_ours(lambda images: ours(images)["res5"], image, large)
    if args.prepare:
        return
    runs = {"Token Adapter": ours} | {name: open_file(large / FILES[name]) for name in FILES}
    passes = {name: partial(run, image) for name, run in runs.items()}
    latencies = time_in_turns(passes, TURNS, progress=with_pauses)
    errors = json.loads(errors_file.read_text())
    rows = [
        {"runtime": name}
        | {f"{kind}_seconds": round(seconds, 2) for kind, seconds in latency._asdict().items()}
        | {"swin_base_token_error": errors[name], "threads": torch.get_num_threads()}
        for name, latency in latencies.items()
    ]
    save_results("int8_peers", rows)


if __name__ == "__main__":
    main()
