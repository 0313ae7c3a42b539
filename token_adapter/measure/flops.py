"""FLOPs as fvcore counts them: a multiply-add is one."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from fvcore.nn.jit_handles import get_shape
from torch import Tensor, nn


def count_gflops(network: nn.Module, images: Tensor) -> float:
    """Count one pass over `images`. Tracing takes the plain form of every operation."""
    analysis = FlopCountAnalysis(network, images)
    analysis.set_op_handle("aten::scaled_dot_product_attention", _attention_flops)
    analysis.set_op_handle("aten::matmul", _product_flops)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return analysis.tracer_warnings("none").total() / 1e9


def _product_flops(inputs: list[Any], outputs: list[Any]) -> int:
    """fvcore's own fails on a vector, and misses a batch that only the second factor has."""
    return math.prod(get_shape(outputs[0])) * get_shape(inputs[0])[-1]


def _attention_flops(inputs: list[Any], _: list[Any]) -> int:
    query, key, value = (get_shape(tensor) for tensor in inputs[:3])
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
