"""The activations that may follow a linear layer."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "quick_gelu"]

FUSED = {  # oneDNN's name and variant, for those that it applies within a product
    "none": ("none", ""),
    "relu": ("relu", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
QUICK_GELU_SLOPE = 1.702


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
