"""Attention among all T tokens of an image."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F


def global_attention(
    qkv: Tensor, heads: int, key_bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Map `qkv` (B, T, 3 C) to (B, T, C). `key_bias` (B, T) is added to each key's logits."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mask = None if key_bias is None else key_bias[:, None, None].to(qkv.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)
