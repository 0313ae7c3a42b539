"""Calls int8 layers twice each, between markers in oneDNN's log, and checks their largest sums."""

from functools import partial

import torch
from torch import nn

from token_adapter.ops import quantised
from token_adapter.ops.linear import linear
from token_adapter.ops.precision import set_precision


def call_twice(function):
    print("first call", flush=True)
    function()
    print("second call", flush=True)
    function()
    print("end", flush=True)


def call_layers():
    layers = nn.ModuleList([nn.Linear(96, 384), nn.Linear(384, 96)])
    set_precision(layers, torch.int8)
    for tokens in (1, 49, 432, 4097):
        for layer in layers:
            call_twice(partial(linear, torch.randn(tokens, layer.in_features), layer))


def check_sums():
    """Once rotated, the tokens are all 255, and the weights as large as any can be."""
    patterns = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 0, 1, 0], [1, -1, 0, 1]])
    weight = quantised.rotate(patterns.repeat(20, 16))
    tokens = quantised.rotate(torch.ones(40, 64))
    products = quantised.QuantisedWeight(weight).multiply(tokens, None)
    torch.testing.assert_close(products, tokens @ weight.t(), rtol=0.01, atol=0)


if __name__ == "__main__":
    with torch.no_grad():
        for _ in range(2):
            call_layers()
            check_sums()
            quantised._is_plain_avx2 = lambda: False  # then the product of newer processors
