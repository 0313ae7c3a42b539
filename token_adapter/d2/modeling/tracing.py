"""Tracing a function of tensors into ONNX, with the loops and the resizing that a tracer lacks.

It uses torch's TorchScript tracer, which takes seconds over free sizes where dynamo takes minutes.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import mul
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from token_adapter.ops.backend import untraced
from token_adapter.ops.sizes import free_sizes

OPSET, _LOOP = 20, "ForEach"
_FILTERS: dict[str, dict[str, Any]] = {  # Pillow's, and then OpenCV's
    "bilinear": {"mode_s": "linear", "antialias_i": 1, "exclude_outside_i": 1},
    "bicubic": {
        "mode_s": "cubic",
        "antialias_i": 1,
        "cubic_coeff_a_f": -0.5,
        "exclude_outside_i": 1,
    },
    "plain": {"mode_s": "linear"},
}
# What `for_each` has met in the present trace: a function, its arguments, and whether it is free.
_bodies: list[tuple[Callable[..., Any], tuple[Tensor, ...], bool]] = []


class _FunctionModule(nn.Module):
    """Weights that a function reaches by itself become the graph's constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.functions = [function]

    def forward(self, *inputs: Tensor) -> Any:
        with _FreeSizeOperations():
            return self.functions[0](*inputs)


class _FreeSizeOperations(TorchFunctionMode):
    """The exporter would fix the sizes behind the two reshapes, and truncate `//`."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.unflatten:
            tensor, axis, sizes = args
            shape = list(tensor.shape)
            shape[axis % len(shape) : axis % len(shape) + 1] = sizes
            return tensor.reshape(shape)
        if function is Tensor.flatten and args[0].dim():
            tensor, first, last = [*args, 0, -1] if len(args) == 1 else [*args, -1][:3]
            shape = list(tensor.shape)
            merged = slice(first % len(shape), last % len(shape) + 1)
            shape[merged] = [reduce(mul, shape[merged])]
            return tensor.reshape(shape)
        if function is Tensor.__floordiv__:
            return torch.div(*args, rounding_mode="floor")
        return function(*args, **(kwargs or {}))


def trace(
    function: Callable[..., Sequence[Tensor]],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str] | None = None,
    free: bool = False,
) -> Any:
    """Return the ONNX model. If sizes are `free`, it takes inputs of any size."""
    import onnx

    axes = {name: list(range(value.dim())) for name, value in inputs.items()} if free else None
    file: Any = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(), free_sizes(free):
        warnings.simplefilter("ignore")  # about fixed sizes, which the export's check would find
        try:
            torch.onnx.export(
                _FunctionModule(function).eval(),
                tuple(inputs.values()),
                file,
                input_names=list(inputs),
                output_names=outputs and list(outputs),
                opset_version=OPSET,
                dynamo=False,
                dynamic_axes=axes,
                autograd_inlining=False,
            )
        finally:
            bodies, _bodies[:] = list(_bodies), []
    model = onnx.load_from_string(file.getvalue())
    for node in model.graph.node:
        if node.op_type == _LOOP:
            node.CopyFrom(_scan_node(node, *bodies[node.attribute[0].i]))
    del model.opset_import[1:]
    return model


def _scan_node(
    placeholder: Any, body: Callable[..., Any], arguments: Sequence[Tensor], free: bool
) -> Any:
    """Return ONNX's loop over the first input of `placeholder`. Its body reads the others."""
    import onnx

    inputs = {f"argument{index}": argument for index, argument in enumerate(arguments)}
    graph = onnx.compose.add_prefix(trace(body, inputs, free=free), f"{placeholder.name}/").graph
    prefixed = (f"{placeholder.name}/{name}" for name in inputs)
    outer_names = dict(zip(prefixed, placeholder.input, strict=True))
    for shared in graph.input[1:]:
        link = onnx.helper.make_node("Identity", [outer_names[shared.name]], [shared.name])
        graph.node.insert(0, link)
    del graph.input[1:]
    for value in graph.output:  # the tracer guesses their sizes
        value.type.tensor_type.ClearField("shape")
    return onnx.helper.make_node(
        "Scan", placeholder.input[:1], placeholder.output, body=graph, num_scan_inputs=1
    )


def for_each(
    function: Callable[..., Sequence[Tensor]], pieces: Tensor, *shared: Tensor, free: bool = True
) -> tuple[Tensor, ...]:
    """Stack the results of `function(piece, *shared)`, in a loop of the file's own.

    Unless `free`, the pieces have one size, which the function may rely on.
    """
    with untraced():
        _bodies.append((function, tuple(value.clone() for value in (pieces[0], *shared)), free))
        results = [torch.stack([part] * len(pieces)) for part in function(pieces[0], *shared)]
    return _ForEach.apply(len(_bodies) - 1, results, pieces, *shared)


class _ForEach(torch.autograd.Function):
    """Leaves a node for `trace` to fill. Of its `results`, only the shapes are right."""

    @staticmethod
    def forward(context: Any, body: int, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def symbolic(graph: Any, body: int, results: list[Tensor], *inputs: Any) -> Any:
        outputs = graph.op(f"token_adapter::{_LOOP}", *inputs, body_i=body, outputs=len(results))
        for value, result in zip(outputs if len(results) > 1 else [outputs], results, strict=True):
            value.setType(
                inputs[0].type().with_dtype(result.dtype).with_sizes([None] * result.dim())
            )
        return outputs


def in_bands(
    function: Callable[..., Sequence[Tensor]], down: Tensor, *shared: Tensor, rows: int = 32
) -> tuple[Tensor, ...]:
    """`for_each` few rows of a resize matrix (H, h), so that large photos need little memory.

    The last band is filled up with zeros.
    """
    bands = F.pad(down, (0, 0, 0, -down.shape[0] % rows)).view(-1, rows, down.shape[1])
    return for_each(function, bands, *shared)


def sides_of(size: Any) -> Tensor:
    return torch.stack([side if isinstance(side, Tensor) else torch.tensor(side) for side in size])


def resize(image: Tensor, size: Sequence[Any], mode: str) -> Tensor:
    """Resize float (3, H, W) with the filter that an `InputMaker` names."""
    return _Resize.apply(image[None], sides_of(size), mode)[0]


def resize_pixels(image: Tensor, size: Sequence[Any], mode: str) -> Tensor:
    """Like `resize`, for whole numbers. An antialiased filter rounds after each axis."""
    for step in [size] if mode == "plain" else [(image.shape[1], size[1]), size]:
        image = (resize(image, step, mode) + 0.501).floor().clamp(0, 255)
    return image


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, size: Tensor, mode: str) -> Tensor:
        return F.interpolate(images, size.tolist(), mode="bilinear")  # only its shape matters

    @staticmethod
    def symbolic(graph: Any, images: Any, size: Any, mode: str) -> Any:
        absent = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        return graph.op("Resize", images, absent, absent, size, axes_i=[2, 3], **_FILTERS[mode])


def open_session(path: str | Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin on after a pass would slow down whatever takes turns with the file.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
