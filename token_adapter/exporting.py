"""Writing a network to ONNX at a fixed size, and checking the file in onnxruntime."""

from __future__ import annotations

from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.files import replacing

TOLERANCE = 0.01  # relative L2; a near-tie in the grouping may fall the other way
LARGEST_FILE = 2**31  # protobuf's limit


class _Flat(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def named(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.network(images)
        return outputs if isinstance(outputs, dict) else {"tokens": outputs}

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(images).values())


@torch.no_grad()
def export_onnx(
    network: nn.Module, traced: Tensor, checked: Tensor, path: Path
) -> dict[str, float]:
    """Trace on one normalised image (1, 3, H, W), and return each output's error on another.

    The file appears only if it passes the check.
    """
    if sum(tensor.nbytes for tensor in network.parameters()) >= LARGEST_FILE:
        raise InputError("the weights cannot be exported: one ONNX file holds at most 2 GB")
    flat = _Flat(network).eval()
    expected = flat.named(checked)
    program = torch.onnx.export(
        flat,
        (traced,),
        input_names=["images"],
        output_names=list(expected),
        dynamo=True,
        optimize=False,  # slow on large graphs, and onnxruntime folds the constants itself
        verbose=False,
    )
    assert program is not None
    with replacing(path) as scratch:
        program.save(scratch, external_data=False)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(scratch, options, ["CPUExecutionProvider"])
        outputs = map(torch.from_numpy, session.run(None, {"images": checked.numpy()}))
        errors = _errors(dict(zip(expected, outputs, strict=True)), expected)
        for name, error in errors.items():
            if not error <= TOLERANCE:
                raise InputError(f"the exported {name} differs by {error:.1%} in onnxruntime")
    return errors


def _errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    if "pred_logits" in expected:  # queries with near-equal scores may trade places
        ours = torch.cdist(expected["pred_logits"][0], actual["pred_logits"][0]).argmin(dim=1)
        actual = {name: values[:, ours] for name, values in actual.items()}
    return {k: float((actual[k] - expected[k]).norm() / expected[k].norm()) for k in expected}
