"""Segmenter's decoders, from T patch tokens (B, T, C) to logits (B, T, K), and its whole pass."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.modules import VitBlock
from token_adapter.ops.linear import Dense, linear
from token_adapter.projects.segmenter.encoder import Vit
from token_adapter.reduction.shrunk import Shrunk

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
            tokens = block.view().attend_among(tokens, log_sizes=log_sizes)
        tokens = self.decoder_norm(tokens)
        patches = F.normalize(linear(tokens[:, :count], Dense(self.proj_patch.t())), dim=2)
        classes = F.normalize(linear(tokens[:, count:], Dense(self.proj_classes.t())), dim=2)
        return self.mask_norm(patches @ classes.transpose(1, 2))


class Network(nn.Module):
    def __init__(self, encoder: Vit, decoder: nn.Module, keep_reduced: bool = False) -> None:
        """With `keep_reduced` the decoder works on the reduced tokens, and logits are restored."""
        super().__init__()
        self.encoder, self.decoder, self.keep_reduced = encoder, decoder, keep_reduced

    @property
    def backbone(self) -> Vit:
        return self.encoder

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalised (B, 3, H, W) to `logits` (B, K, H, W)."""
        size = [side * self.encoder.patch for side in self.encoder.grid_size(images)]
        logits = F.interpolate(self.patch_logits(images), size, mode="bilinear")
        return {"logits": logits[:, :, : images.shape[2], : images.shape[3]]}

    def patch_logits(self, images: Tensor) -> Tensor:
        """Return (B, K, h, w), for the grid of patches."""
        encoded = self.encoder(images, self.keep_reduced)
        if isinstance(encoded, Shrunk):
            logits = encoded.spread(self.decoder(encoded.tokens, encoded.log_sizes()))
        else:
            logits = self.decoder(encoded[:, self.encoder.prefixed :])
        return logits.unflatten(1, self.encoder.grid_size(images)).permute(0, 3, 1, 2)
