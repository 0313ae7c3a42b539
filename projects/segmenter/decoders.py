"""From T patch tokens (B, T, C) to their logits over K classes, (B, T, K)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.hosts.modules import VitBlock
from token_adapter.hosts.vit import run_block
from token_adapter.ops.linear import Dense, linear

HEAD_WIDTH = 64


class LinearDecoder(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: Tensor, log_sizes: Tensor | None = None) -> Tensor:
        return linear(tokens, self.head).float()


class MaskDecoder(nn.Module):
    def __init__(self, width: int, classes: int, depth: int = 2) -> None:
        super().__init__()
        self.cls_emb = nn.Parameter(0.02 * torch.randn(1, classes, width))
        self.proj_patch = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.proj_classes = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.blocks = nn.ModuleList(VitBlock(width, width // HEAD_WIDTH) for _ in range(depth))
        self.proj_dec = nn.Linear(width, width)
        self.decoder_norm = nn.LayerNorm(width)
        self.mask_norm = nn.LayerNorm(classes)

    def forward(self, tokens: Tensor, log_sizes: Tensor | None = None) -> Tensor:
        """`log_sizes` (B, T) says how many patches each token stands for."""
        count, classes = tokens.shape[1], self.cls_emb.expand(tokens.shape[0], -1, -1)
        tokens = torch.cat([linear(tokens, self.proj_dec).float(), classes], dim=1)
        if log_sizes is not None:
            log_sizes = F.pad(log_sizes, (0, classes.shape[1]))
        for block in self.blocks:
            assert isinstance(block, VitBlock)
            tokens = run_block(tokens, block.view(), log_sizes)
        tokens = self.decoder_norm(tokens)
        patches = F.normalize(linear(tokens[:, :count], Dense(self.proj_patch.t())), dim=2)
        classes = F.normalize(linear(tokens[:, count:], Dense(self.proj_classes.t())), dim=2)
        return self.mask_norm(patches @ classes.transpose(1, 2))
