"""Writing a network to ONNX at a fixed size, and checking the file in onnxruntime."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.io.writing import output_file

TOLERANCE = 0.01  # relative L2; a near-tie in the grouping may fall the other way
OPSET, MARK = 20, "Exported by Token Adapter"
LARGEST_FILE = 2**31  # protobuf's limit
_CHATTY = "torch.onnx._internal.exporter._schemas", "onnxscript.optimizer"  # on their own insides


class _Flat(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def named(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.network(images)
        return outputs if isinstance(outputs, dict) else {"tokens": outputs}

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(images).values())


def export_onnx(
    network: nn.Module, traced: Tensor, checked: Tensor, path: Path
) -> dict[str, float]:
    """Trace on one normalised image (1, 3, H, W), and return each output's error on another.

    The file appears only if it passes the check.
    """
    model, errors = checked_graph(network, traced, checked)
    with output_file(path).writing(path.name) as scratch:
        onnx.save(model, scratch, "protobuf")
    return errors


@torch.no_grad()
def checked_graph(
    network: nn.Module, traced: Tensor, checked: Tensor, unchecked: Collection[str] = ()
) -> tuple[onnx.ModelProto, dict[str, float]]:
    """Like `export_onnx`, but return the model too, and write nothing."""
    if sum(tensor.nbytes for tensor in network.parameters()) >= LARGEST_FILE:
        raise InputError("the weights cannot be exported: one ONNX file holds at most 2 GB")
    flat = _Flat(network).eval()
    expected = flat.named(checked)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.ERROR)
    program = torch.onnx.export(
        flat,
        (traced,),
        input_names=["images"],
        output_names=list(expected),
        opset_version=OPSET,
        dynamo=True,
        optimize=False,  # its rewriting is slow on large graphs
        verbose=False,
    )
    assert program is not None
    _tidy(program.model)
    model = program.model_proto
    model.doc_string = MARK
    names = [name for name in expected if name not in unchecked]
    outputs = map(torch.from_numpy, open_session(model).run(names, {"images": checked.numpy()}))
    actual = dict(zip(names, outputs, strict=True))
    errors = _errors(actual, {name: expected[name] for name in names})
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise InputError(f"the exported {name} differs by {error:.1%} in onnxruntime")
    return model, errors


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(model.SerializeToString(), None, ["CPUExecutionProvider"])


def _tidy(model: Any) -> None:
    """Remove what onnxruntime would warn about, a line each: casts of constants, unused weights."""
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(model)
    for node in model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths


def _errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    if "pred_logits" in expected:  # queries with near-equal scores may trade places
        ours = torch.cdist(expected["pred_logits"][0], actual["pred_logits"][0]).argmin(dim=1)
        actual = {name: values[:, ours] for name, values in actual.items()}
    return {k: float((actual[k] - expected[k]).norm() / expected[k].norm()) for k in expected}
