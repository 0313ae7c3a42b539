"""Joining the resizing, the network and the post-processing into one ONNX file."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from detectron2.config import CfgNode
from torch import Tensor

from token_adapter.d2.data.classes import model_classes
from token_adapter.d2.export import graphs
from token_adapter.d2.export.cores import CHOSEN
from token_adapter.d2.export.onnx_file import OPSET, checked_graph, open_session
from token_adapter.d2.meta_arch import MetaArch, predicted_tasks
from token_adapter.errors import InputError
from token_adapter.io.writing import output_file

FORMAT = 1


def exported_task(cfg: CfgNode) -> str:
    for task in graphs.OUTPUTS:
        if task in predicted_tasks(cfg):
            return task
    raise InputError(
        "--scope ready is for instances, boxes and semantic labels, and this config gives "
        f"{' and '.join(predicted_tasks(cfg)) or 'no'} results: try --scope backbone"
    )


def usual_canvas(cfg: CfgNode, model: MetaArch) -> tuple[int, int]:
    """Return a square that holds photos at their test size, up to twice as long as wide."""
    side, multiple = model.usual_side(cfg), model.size_divisibility
    if exported_task(cfg) == "instance":
        side = min(2 * side or math.inf, cfg.INPUT.MAX_SIZE_TEST)
    return (multiple * math.ceil(round(side * cfg.INPUT.SCALE_TEST) / multiple),) * 2


def export_ready(
    cfg: CfgNode, model: MetaArch, traced: Tensor, checked: Tensor, threshold: float, path: Path
) -> dict[str, float]:
    """Like `export_onnx`. The images' size is the canvas, on which the network always runs."""
    task, canvas = exported_task(cfg), list(traced.shape[2:])
    whole, errors = checked_graph(model.export_core(), traced, checked, CHOSEN)
    before, after = _around(model, task)
    signature = f"around (uint8[H, W, 3] image) => ({graphs.OUTPUTS[task]})"
    header = f'<ir_version: {whole.ir_version}, opset_import: ["" : {OPSET}]>'
    first, last = (
        onnx.parser.parse_model(f"{header} {signature} {{ {text} }}").graph
        for text in (before, after)
    )
    _surround(whole.graph, first, last, _constants(cfg, canvas, threshold))
    classes = model_classes(cfg)
    about = {
        "format": FORMAT,
        "class_names": [category["name"] for category in classes],
        "class_ids": [category["id"] for category in classes],
        "canvas": canvas,
        "threshold": threshold,
    }
    onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in about.items()})
    open_session(whole).run(None, {"image": np.zeros((30, 40, 3), np.uint8)})
    with output_file(path).writing(path.name) as scratch:
        onnx.save(whole, scratch, "protobuf")
    return errors


def _around(model: Any, task: str) -> tuple[str, str]:
    size = graphs.FITTED if task == "instance" else graphs.STRETCHED
    before = graphs.TO_CANVAS.format(size=size, filter=graphs.FILTERS[model.prepare.mode])
    if task == "semantic":
        return before, graphs.LABELS
    parts = [graphs.SCORES_AS_THEY_ARE, graphs.INSTANCES]
    if task == "instance":
        if model.postprocessor.score_by_mask:
            parts[0] = graphs.SCORES_BY_MASK
        parts = [graphs.MASKS, *parts, graphs.KEPT_MASKS]
    return before, "\n".join([graphs.CANDIDATES, *parts])


def _constants(cfg: CfgNode, canvas: list[int], threshold: float) -> dict[str, Any]:
    share, short = cfg.INPUT.SCALE_TEST, cfg.INPUT.MIN_SIZE_TEST
    integers = {"canvas": canvas, "channels": [2, 1, 0] if cfg.INPUT.FORMAT == "BGR" else [0, 1, 2]}
    reals = {
        "mean": np.reshape(cfg.MODEL.PIXEL_MEAN, (3, 1, 1)),
        "deviation": np.reshape(cfg.MODEL.PIXEL_STD, (3, 1, 1)),
        "threshold": threshold,
        # A short side of 0 keeps the photo's own size.
        "short_side": share * short or math.inf,
        "long_side": share * cfg.INPUT.MAX_SIZE_TEST if short else math.inf,
        "most_scale": math.inf if short else share,
    }
    return {
        **{name: np.array(value, np.int64) for name, value in (graphs.INTEGERS | integers).items()},
        **{name: np.array(value, np.float32) for name, value in (graphs.REALS | reals).items()},
    }


def _surround(core: Any, first: Any, last: Any, constants: dict[str, Any]) -> None:
    """Put the graphs `first` and `last` around `core`, in place. Shared names connect them."""
    shared = {"", "images", *CHOSEN}
    for node in core.node:  # the network's own names may be anything
        for names in (node.input, node.output):
            names[:] = [name if name in shared else f"core/{name}" for name in names]
    for value in (*core.initializer, *core.value_info):
        value.name = value.name if value.name in shared else f"core/{value.name}"
    used = {name for node in (*first.node, *last.node) for name in node.input}
    core.initializer.extend(
        onnx.numpy_helper.from_array(value, name)
        for name, value in constants.items()
        if name in used
    )
    for index, node in enumerate(first.node):
        core.node.insert(index, node)
    core.node.extend(last.node)
    core.value_info.extend(core.input)
    for own, new in ((core.input, last.input), (core.output, last.output)):
        del own[:]
        own.extend(new)
