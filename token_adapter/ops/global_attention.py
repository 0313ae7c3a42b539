"""Attention among all T tokens of an image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import note, uses_onednn
from token_adapter.ops.linear import Dense, linear

FEWEST_TOKENS_BY_HEAD = 256  # below this, the calls cost more than they save
LOGITS_AT_ONCE = 2**19


def global_attention(
    qkv: Tensor, heads: int, key_bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Map `qkv` (B, T, 3 C) to (B, T, C). `key_bias` (B, T) is added to each key's logits."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if uses_onednn(qkv) and qkv.shape[1] >= FEWEST_TOKENS_BY_HEAD:
        note("global attention", "oneDNN")
        return _head_by_head(q, k, v, key_bias, scale or q.shape[3] ** -0.5).to(qkv.dtype)
    note("global attention", "PyTorch")
    mask = None if key_bias is None else key_bias[:, None, None].to(qkv.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)


def _head_by_head(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, scale: float) -> Tensor:
    """Treat each head's keys and values (B, heads, T, D) as linear layers.

    torch's fused attention multiplies with MKL, which is the slower library on AMD processors.
    """
    batch, heads, tokens, depth = q.shape
    step = -(-tokens // -(-tokens * tokens // LOGITS_AT_ONCE))
    result = torch.empty(batch, tokens, heads, depth)
    for image in range(batch):
        bias = None if key_bias is None else key_bias[image].float()
        for head in range(heads):
            keys = Dense(k[image, head].float() * scale, bias)
            values = Dense(v[image, head].t().contiguous().float())
            for start in range(0, tokens, step):
                rows = slice(start, start + step)
                weights = linear(q[image, head, rows], keys).softmax(dim=1)
                result[image, rows, head] = linear(weights, values)
    return result.flatten(2)
