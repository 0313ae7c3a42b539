"""Writing an ONNX file that says what it returns, and checking it against the model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import onnx
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from torch import Tensor, nn

from token_adapter.d2.config.loading import ONNX_FORMAT
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.predictor import Predictor
from token_adapter.d2.evaluation.scores import agreement
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.ready import OUTPUTS, RAW_OUTPUTS
from token_adapter.d2.modeling.result import Result
from token_adapter.d2.modeling.tracing import open_session, trace
from token_adapter.d2.modeling.verdict import valid_verdict
from token_adapter.errors import InputError
from token_adapter.io.photos import read_photo
from token_adapter.setting import Setting

LARGEST_FILE = 2**31  # protobuf's limit
TRACED_PHOTO = 480, 640, 3
# The relative L2 error of raw outputs, and the share of a ready file's answers that may differ, by
# precision. A near-tie in a grouping may fall the other way, and onnxruntime rounds otherwise.
MOST_ERROR = {"fp32": 0.01, "fp16": 0.05, "int8": 0.15}
MOST_DISAGREEMENT = {"fp32": 0.1, "fp16": 0.2, "int8": 0.3}


def check_exportable(cfg: CfgNode) -> None:
    if cfg.MODEL.PRECISION not in MOST_ERROR:
        raise InputError(
            f"onnxruntime has no {cfg.MODEL.PRECISION}: set MODEL.PRECISION fp16 or int8"
        )
    if cfg.TEST.AUG.ENABLED:
        raise InputError("TEST.AUG cannot be exported: it runs the network at several sizes")


def export_ready(
    predictor: Predictor, threshold: float, photos: Sequence[Path], path: Path
) -> dict[str, float]:
    """Write the file, and return its agreement with `predictor` on photos of several shapes."""
    model, cfg = _frozen(predictor.model), predictor.cfg
    ready, photo = model.ready(), np.resize(read_photo(photos[0]), TRACED_PHOTO)
    predictor(photo)  # `focus` folds its calibration
    defaults = {"threshold": threshold, "margin": 0.0}
    inputs = {"image": torch.from_numpy(photo)} | {
        f"{name}_used": torch.tensor(0.0) for name in defaults
    }
    graph = trace(ready, inputs, ready.outputs, free=True)
    _declare(graph, defaults)
    takes = {"image": "uint8 (H, W, 3): a photo in RGB, of any size"}
    takes["threshold"] = f"float (): optional; the lowest score of an instance, else {threshold:g}"
    takes["margin"] = "float (): optional; how many pixels a box may reach beyond the photo, else 0"
    facts = {"tasks": predictor.tasks, "threshold": threshold}
    facts |= {"detections": cfg.TEST.DETECTIONS_PER_IMAGE, "verdict": valid_verdict(cfg, model)}
    _save(graph, cfg, takes, {name: OUTPUTS[name] for name in ready.outputs}, facts, path)

    exported, agreements = Predictor(path), {}
    for name, pixels in _in_several_shapes(photos):
        # A threshold would make a whole object of the smallest difference.
        expected, actual = (Result.from_output(run(pixels, 0)) for run in (predictor, exported))
        agreements[name] = agreement(expected, actual, with_scores=True)
    if not 1 - fmean(agreements.values()) <= MOST_DISAGREEMENT[cfg.MODEL.PRECISION]:
        name = min(agreements, key=agreements.__getitem__)
        raise InputError(
            f"the file agrees with Predictor on only {fmean(agreements.values()):.0%} of the "
            f"answers, and on {agreements[name]:.0%} for {name}, so it is not kept"
        )
    return agreements


def export_network(
    model: MetaArch, network: nn.Module, cfg: CfgNode, traced: Tensor, checked: Tensor, path: Path
) -> dict[str, float]:
    """Trace `network` on one normalised image (1, 3, H, W), and return its errors on another."""

    def named(images: Tensor) -> dict[str, Tensor]:
        outputs = network(images)
        return outputs if isinstance(outputs, dict) else {"tokens": outputs}

    with torch.no_grad():
        expected = named(checked)
    _frozen(network)
    graph = trace(lambda images: [*named(images).values()], {"images": traced}, list(expected))
    statistics = model.pixel_mean, model.pixel_std  # a hub model brings its own
    mean, std = ([round(value, 4) for value in rgb.flatten().tolist()] for rgb in statistics)
    colours = f"{cfg.INPUT.FORMAT}, less {mean}, over {std}"
    takes = {"images": f"float {tuple(traced.shape)}: 0 to 255 in {colours}"}
    facts = {"verdict": valid_verdict(cfg, model)}
    _save(graph, cfg, takes, {name: RAW_OUTPUTS[name] for name in expected}, facts, path)

    outputs = open_session(path).run(None, {"images": checked.numpy()})
    actual = dict(zip(expected, map(torch.from_numpy, outputs), strict=True))
    if "pred_logits" in expected:  # queries with near-equal scores may trade places
        before, after = (
            torch.cat([raw["pred_logits"], raw["pred_boxes"]], 2)[0] for raw in (expected, actual)
        )
        nearest = torch.cdist(before.double(), after.double()).argmin(dim=1)
        actual = {name: values[:, nearest] for name, values in actual.items()}
    errors = {
        k: float((actual[k] - v).float().norm() / v.float().norm()) for k, v in expected.items()
    }
    for name, error in errors.items():
        if not error <= MOST_ERROR[cfg.MODEL.PRECISION]:
            raise InputError(f"the exported {name} differs by {error:.1%} in onnxruntime")
    return errors


def _frozen(model: Any) -> Any:
    if sum(tensor.nbytes for tensor in model.parameters()) >= LARGEST_FILE:
        raise InputError("the weights cannot be exported: one ONNX file holds at most 2 GB")
    return model.requires_grad_(False)


def _declare(model: Any, defaults: Mapping[str, float]) -> None:
    """Give the traced graph its final inputs, and outputs without the tracer's guessed sizes."""
    graph = model.graph
    del graph.input[:]
    graph.input.append(
        onnx.helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, ["H", "W", 3])
    )
    for name, default in defaults.items():
        optional = onnx.parser.parse_graph(f"""
            start (optional(float) {name}) => (float {name}_used) {{
                has_{name} = OptionalHasElement ({name})
                {name}_used = If (has_{name}) <
                    then_branch = given () => (float a) {{ a = OptionalGetElement ({name}) }},
                    else_branch = usual () => (float b) {{
                        b = Constant <value_float = {default:e}> ()
                    }}
                >
            }}""")
        for index, node in enumerate(optional.node):
            graph.node.insert(index, node)
        graph.input.extend(optional.input)
    for value in graph.output:
        for side in value.type.tensor_type.shape.dim:
            side.Clear()


def _save(
    model: Any, cfg: CfgNode, takes: Record, gives: Record, facts: Record, path: Path
) -> None:
    classes = model_classes(cfg).categories if cfg.MODEL.WEIGHTS else []
    about = {"format": ONNX_FORMAT, "inputs": takes, "outputs": gives, **facts}
    about |= {f"class_{key}s": [category[key] for category in classes] for key in ("name", "id")}
    about["class_is_thing"] = [category["isthing"] for category in classes]
    about["setting"] = Setting.from_config(cfg).name
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    path.write_bytes(model.SerializeToString())


def _in_several_shapes(photos: Sequence[Path]) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """Yield each photo, and of the first an upright half, a flat strip and a small copy."""
    first = read_photo(photos[0])
    height, width = first.shape[:2]
    cuts = (
        first[:, width // 4 : 3 * width // 4 + 1],
        first[height // 3 : height // 2 + 1],
        first[::5, ::5],
    )
    named = chain(((path, read_photo(path)) for path in photos), ((photos[0], cut) for cut in cuts))
    for path, pixels in named:
        yield f"{path.name} at {pixels.shape[1]} x {pixels.shape[0]}", np.ascontiguousarray(pixels)
