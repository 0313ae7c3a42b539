"""Segmenter's parts put together: one pass from images to logits."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.hosts.spans import Reduced
from token_adapter.projects.segmenter.encoder import Vit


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
        encoded = self.encoder(images, self.keep_reduced)
        if isinstance(encoded, Reduced):
            logits = encoded.spread(self.decoder(encoded.tokens, encoded.log_sizes))
        else:
            logits = self.decoder(encoded[:, self.encoder.prefixed :])
        size, patch = self.encoder.grid_size(images), self.encoder.patch
        logits = logits.unflatten(1, size).permute(0, 3, 1, 2)
        logits = F.interpolate(logits, (size[0] * patch, size[1] * patch), mode="bilinear")
        return {"logits": logits[:, :, : images.shape[2], : images.shape[3]]}
