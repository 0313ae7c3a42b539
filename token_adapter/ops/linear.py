"""Linear layers and convolutions. Each runs in the precision of its weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import is_tuned_cpu, multiplies_in_float32, note, uses_onednn
from token_adapter.ops.packing import packed

Activation = Literal["none", "relu", "gelu"]

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PIECE_ROWS = 2592  # enough to repay oneDNN's repacking of the weights; temporaries stay small


class Dense(NamedTuple):
    """The tensors of a linear layer that is not a module of its own."""

    weight: Tensor  # (out, in)
    bias: Tensor | None = None


@dataclass(eq=False)
class Joined:
    """Linear layers that read one input, such as separate q, k and v, taken as one."""

    parts: tuple[nn.Linear, ...]

    @property
    def weight(self) -> Tensor:
        return torch.cat([part.weight for part in self.parts])

    @property
    def bias(self) -> Tensor:
        return torch.cat(
            [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in self.parts]
        )


Layer = nn.Linear | Dense | Joined


def linear(x: Tensor, layer: Layer, activation: Activation = "none") -> Tensor:
    """Map (..., in) to (..., out)."""
    if isinstance(layer, Joined):
        return torch.cat([linear(x, part, activation) for part in layer.parts], dim=-1)
    weight, bias = layer.weight, layer.bias
    x = x.to(weight.dtype)
    if multiplies_in_float32(weight):
        return linear(x.float(), Dense(*_widened(layer)), activation).to(weight.dtype)
    if uses_onednn(weight) and x.numel():
        note("linear layers", "oneDNN")
        variant = "none" if activation == "gelu" else ""  # the exact GELU, not tanh
        weight = packed(weight, x.numel() // x.shape[-1])
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], variant)
    note("linear layers", "PyTorch")
    x = F.linear(x, weight, bias)
    if activation == "none":
        return x
    return F.gelu(x) if activation == "gelu" else F.relu(x)


def convolve(grid: Tensor, layer: nn.Conv2d) -> Tensor:
    """Map (B, H, W, in) to (B, H', W', out)."""
    if layer.kernel_size == layer.stride == (1, 1):
        return linear(grid, Dense(layer.weight.flatten(1), layer.bias))
    return convolve_maps(grid.permute(0, 3, 1, 2), layer).permute(0, 2, 3, 1)


def convolve_maps(maps: Tensor, layer: nn.Conv2d) -> Tensor:
    """Map (B, in, H, W) to (B, out, H', W')."""
    maps = maps.to(layer.weight.dtype)
    if multiplies_in_float32(layer.weight):
        return F.conv2d(maps.float(), *_widened(layer), layer.stride, layer.padding).to(maps.dtype)
    return F.conv2d(maps, layer.weight, layer.bias, layer.stride, layer.padding)


def _widened(layer: nn.Linear | nn.Conv2d | Dense) -> tuple[Tensor, Tensor | None]:
    return layer.weight.float(), None if layer.bias is None else layer.bias.float()


def in_pieces(
    function: Callable[..., Tensor], *tables: Tensor, rows: int = PIECE_ROWS, reuse: bool = False
) -> Tensor:
    """Apply a per-token function to tables (B, N, ...), on CPU a cache-sized piece at a time.

    With `reuse` the result may overwrite the first table: fresh memory costs a fault per page.
    """
    batch, count = tables[0].shape[:2]
    if not is_tuned_cpu(tables[0]) or batch * count <= rows:
        return function(*tables)
    pieces = -(-batch * count // rows)
    step = -(-count // pieces)
    first = function(*(table[:, :step] for table in tables))
    result = tables[0] if reuse else first.new_empty(batch, count, *first.shape[2:])
    result[:, :step] = first
    for start in range(step, count, step):
        piece = slice(start, start + step)
        result[:, piece] = function(*(table[:, piece] for table in tables))
    return result


def set_precision(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the linear layers and convolutions. Norms and residual streams stay in float32."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)
