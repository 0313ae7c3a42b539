"""Attention among all T tokens of an image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import note, outruns_mkl
from token_adapter.ops.linear import Dense, linear

FEWEST_LOGITS_BY_HEAD = 256**2  # below this, the calls cost more than they save
LOGITS_AT_ONCE = 2**19


def by_head(table: Tensor, parts: int, heads: int) -> Tensor:
    """View (B, T, parts * C) as (parts, B, heads, T, D)."""
    return table.unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def attend(
    q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Map queries (B, heads, Q, E) to (B, Q, C), given keys (.., T, E) and values (.., T, D)."""
    if outruns_mkl(v) and q.shape[2] * k.shape[2] >= FEWEST_LOGITS_BY_HEAD:
        return head_by_head(q, k, v, key_bias, scale or q.shape[3] ** -0.5)
    note("global attention", "PyTorch")
    mask = None if key_bias is None else key_bias[:, None, None].to(q.dtype)
    depth, wider = int(v.shape[3]), int(k.shape[3]) - int(v.shape[3])
    if wider and not v.is_cuda:  # the CPU's fused form needs one width
        v = F.pad(v, (0, wider))
    attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return (attended[..., :depth] if wider else attended).transpose(1, 2).flatten(2)


def head_by_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_bias: Tensor | None,
    scale: float,
    line_terms: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Treat each head's keys and values as linear layers.

    torch's fused attention multiplies with MKL, which is the slower library on AMD processors.
    `line_terms` (B, heads, Q, lines) add to each query's logits by the key's row, and its column.
    """
    note("global attention", "oneDNN")
    batch, heads, queries, _ = q.shape
    step = -(-queries // -(-queries * k.shape[2] // LOGITS_AT_ONCE))
    result = v.new_empty(batch, queries, heads, v.shape[3])
    for image in range(batch):
        bias = None if key_bias is None else key_bias[image].float()
        for head in range(heads):
            keys = Dense(k[image, head].float() * scale, bias)
            values = Dense(v[image, head].t().contiguous().float())
            for start in range(0, queries, step):
                rows = slice(start, start + step)
                logits = linear(q[image, head, rows], keys)
                if line_terms is not None:
                    down, across = (term[image, head, rows] for term in line_terms)
                    logits.view(*down.shape, -1).add_(down[..., None]).add_(across[:, None])
                result[image, rows, head] = linear(torch.softmax(logits, 1, out=logits), values)
    return result.flatten(2)
