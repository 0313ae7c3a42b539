"""A tiny MLP whose hidden tokens peak as a trained Swin's do, and how to measure the harm."""

import torch
from torch import nn


@torch.no_grad()
def mlp_with_peaks(is_sparse):
    """Return both layers, and tokens (200, 64) that each peak in one of 32 hidden channels."""
    first, second, x = nn.Linear(64, 256), nn.Linear(256, 64), torch.randn(200, 64)
    x[:, :32] = 3 * torch.eye(32)[torch.randint(32, (200,))]
    first.weight *= 2
    if is_sparse:  # the others are nearly all zero, and an error that they share adds up
        first.weight *= 3
        first.bias -= 5
        second.weight += 0.03
    first.weight[::8] = 14 * torch.eye(32, 64)
    second.weight[:, ::8] /= 5 if is_sparse else 200
    return first, second, x


def token_error(actual, expected):
    """The mean relative error of a token."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())
