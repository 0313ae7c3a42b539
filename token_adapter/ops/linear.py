"""Linear layers and convolutions. Each runs in the precision of its weight, or in int8."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.errors import UnsupportedModelError
from token_adapter.ops import int8
from token_adapter.ops.backend import (
    fuses_activation,
    has_avx512,
    is_exporting,
    is_tuned_cpu,
    keep_freed_memory,
    multiplies_in_float32,
    note,
    uses_onednn,
)
from token_adapter.ops.versions import cached_copy, is_trusted

PIECE_ROWS = 2592  # enough to repay oneDNN's repacking of the weights; temporaries stay small
MOST_PACKED_ROWS = 1536  # with more, repacking is cheap and a copy is not worth its memory
INT8_VALUES_AT_ONCE, FEWEST_INT8_ROWS = 2**21, 768
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "quick_gelu"]

FUSED = {  # oneDNN's name and variant, for those that it applies within a product
    "none": ("none", ""),
    "relu": ("relu", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
QUICK_GELU_SLOPE = 1.702


class Dense(NamedTuple):
    """The tensors of a linear layer that is not a module of its own."""

    weight: Tensor  # (out, in)
    bias: Tensor | None = None
    parts: tuple[nn.Module, ...] = ()  # whose weights it holds, if it is to run in int8 as they do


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
    if isinstance(layer, nn.Module) and not isinstance(layer, nn.Linear):
        refuse_wrapper(layer)
    if is_int8 := int8.is_marked(layer):
        if is_exporting():
            return activate(int8.exported(x, layer), activation)
        if x.numel() and (quantised := int8.quantised(layer)):
            y = quantised.multiply(x.reshape(-1, x.shape[-1]).float(), layer.bias)
            return activate(y, activation, in_place=True).view(*x.shape[:-1], -1)
    if isinstance(layer, Joined):
        return torch.cat([linear(x, part, activation) for part in layer.parts], dim=-1)
    if is_int8 and int8.is_compact(layer):
        layer = Dense(*_widened(layer))
    weight, bias = layer.weight, layer.bias
    if x.dtype != weight.dtype:
        x = x.to(weight.dtype)
    if weight.dtype != torch.float32 and multiplies_in_float32(weight):
        return linear(x.float(), Dense(*_widened(layer)), activation).to(weight.dtype)
    if uses_onednn(weight) and x.numel() and (operand := _for_onednn(weight, x)) is not None:
        note("linear layers", "oneDNN")
        name, variant = FUSED.get(activation, FUSED["none"])
        y = torch.ops.mkldnn._linear_pointwise(x, operand, bias, name, [], variant)
        return y if activation in FUSED else activate(y, activation, in_place=True)
    note("linear layers", "PyTorch")
    if bias is not None and _suits_cublas(activation, x.dtype) and fuses_activation(x):
        rows, is_gelu = x.flatten(0, -2), activation != "relu"
        y = torch._addmm_activation(bias, rows, weight.t(), use_gelu=is_gelu)
        return y.view(*x.shape[:-1], -1)
    return activate(F.linear(x, weight, bias), activation, activation != "none" and is_tuned_cpu(x))


def _for_onednn(weight: Tensor, x: Tensor) -> Tensor | None:
    """Return the form of `weight` that oneDNN is to multiply `x` with, or None if MKL is faster.

    oneDNN repacks a plain weight in every call, which takes much of the time of a few tokens.
    """
    if weight.dtype != torch.float32:
        return weight
    if not (is_trusted(weight) or has_avx512()):  # checking a copy would cost more than it saves
        return weight if torch.get_num_threads() > 1 else None
    if not isinstance(weight, nn.Parameter) or x.numel() > MOST_PACKED_ROWS * x.shape[-1]:
        return weight
    pack = partial(torch.ops.mkldnn._reorder_linear_weight, weight.detach(), MOST_PACKED_ROWS)
    return cached_copy([weight], "packed", pack)


def _suits_cublas(activation: Activation, dtype: torch.dtype) -> bool:
    """cuBLAS's GELU is the tanh form. On trained weights only bf16's rounding hides that."""
    if activation == "gelu":
        return dtype == torch.bfloat16
    return activation == "relu" or (activation == "gelu_tanh" and dtype.itemsize == 2)


def refuse_wrapper(layer: nn.Module) -> NoReturn:
    """We read weights directly, which would skip a wrapper such as LoRA."""
    kind = type(layer)
    raise UnsupportedModelError(
        f"the model has a {kind.__module__}.{kind.__name__} in place of a plain nn.Linear, which "
        "our operations would skip. Merge an adapter such as LoRA into the weights first, as "
        "peft's merge_and_unload() does, and load a quantised model unquantised"
    )


def two_layers(x: Tensor, first: Layer, activation: Activation, second: Layer) -> Tensor:
    """Map (..., in) through two linear layers with an activation between them."""
    expand = int8.quantised(first) if x.numel() else None
    contract = int8.quantised(second, after_relu=activation == "relu") if expand else None
    if expand is None or contract is None:
        return linear(linear(x, first, activation), second)
    rows = x.reshape(-1, x.shape[-1]).float()
    result = rows.new_empty(len(rows), contract.out_features)
    # Several passes go over the hidden tokens, best in the cache.
    rows_at_once = max(FEWEST_INT8_ROWS, INT8_VALUES_AT_ONCE // expand.out_features)
    pieces = max(1, round(len(rows) / rows_at_once))
    for piece, out in zip(rows.chunk(pieces), result.chunk(pieces), strict=True):
        hidden = activate(expand.multiply(piece, first.bias), activation, in_place=True)
        contract.multiply(hidden, second.bias, out)
    return result.view(*x.shape[:-1], -1)


def convolve(grid: Tensor, layer: nn.Conv2d) -> Tensor:
    """Map (B, H, W, in) to (B, H', W', out). Never in int8, which would save no time here."""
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
    if is_tuned := is_tuned_cpu(tables[0]):
        keep_freed_memory()
    if not is_tuned or batch * count <= rows:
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


def activate(x: Tensor, activation: Activation, in_place: bool = False) -> Tensor:
    if activation == "none":
        return x
    if activation == "relu":
        return F.relu(x, in_place)
    if activation == "quick_gelu":
        if in_place and x.dtype == torch.float32:
            return F.silu(x.mul_(QUICK_GELU_SLOPE), inplace=True).mul_(1 / QUICK_GELU_SLOPE)
        return x * torch.sigmoid(QUICK_GELU_SLOPE * x)
    gelu = torch.ops.aten.gelu_ if in_place else F.gelu
    return gelu(x, approximate=FUSED[activation][1])
