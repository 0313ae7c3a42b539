"""The parts of transformers' SAM, as functions of tensors, for a square of any size.

Shapes: a grid of h x w patches, D channels, n boxes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.d2.checkpoint.hub import tune_linear_layers
from token_adapter.ops.linear import Activation, Dense, convolve, linear

GPU_BOXES_AT_ONCE = 32  # on a CPU, one box's temporaries already fill the cache


class Tower(nn.Module):
    """The image encoder. Its own `forward` takes one size only."""

    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.vision, self.patch = vision, vision.config.patch_size

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised (B, 3, H, W) to the embedding, (B, D, h, w)."""
        vision, neck = self.vision, self.vision.neck
        grid = vision.patch_embed.projection(images).permute(0, 2, 3, 1)
        if vision.pos_embed is not None:
            grid = self._positions(int(grid.shape[1]), int(grid.shape[2])) + grid
        for layer in vision.layers:
            grid = layer(grid)
        for layer, norm in ((neck.conv1, neck.layer_norm1), (neck.conv2, neck.layer_norm2)):
            grid = _norm(convolve(grid, layer), norm)
        return grid.permute(0, 3, 1, 2)

    def _positions(self, height: int, width: int) -> Tensor:
        table = self.vision.pos_embed
        if table.shape[1:3] == (height, width):
            return table
        table = F.interpolate(table.permute(0, 3, 1, 2), (height, width), mode="bicubic")
        return table.permute(0, 2, 3, 1)


def by_name(features: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """SAM's encoder gives the embedding alone, and SAM 2's two finer maps after it."""
    return features if isinstance(features, dict) else {"tokens": features}


class Head(nn.Module):
    """On a smaller square than it was trained on, two corrections apply: see docs/method.md."""

    margin = 1.8  # added to the logits for each halving of the side
    closeness = 0.5  # zoomed, positions span the square's share of the trained side to this power

    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.positions = sam.shared_image_embedding
        self.prompt_encoder, self.decoder = sam.prompt_encoder, sam.mask_decoder
        tune_linear_layers(self.decoder)

    def forward(
        self, maps: Sequence[Tensor], boxes: Tensor, is_zoomed: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Map one image's `maps` and corners (n, 4), as shares of the square, to one mask each.

        The maps are the embedding (1, D, h, w) and, for SAM 2, two finer ones.
        Returns the logits (n, 4h, 4w) and the IoU that the model expects of them, (n,).
        """
        size, encoder = maps[0].shape[2:], self.prompt_encoder
        share = min(1.0, int(size[0]) / encoder.image_embedding_size[0])
        y, x = ((torch.arange(side, device=boxes.device) + 0.5) / side for side in size)
        centres = torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2)
        if is_zoomed:
            centres, boxes = (0.5 + (xy - 0.5) * share**self.closeness for xy in (centres, boxes))
        positions = self.positions(centres).permute(2, 0, 1)[None]
        corners = encoder(None, None, encoder.input_image_size * boxes[None], None)[0][0]
        embedding = maps[0] + encoder.no_mask_embed.weight[..., None, None]
        finer = [_by_patch(grid[0], level) for level, grid in enumerate(maps[1:], start=1)]
        step = 1 if boxes.is_cpu else GPU_BOXES_AT_ONCE
        read = self.usual_mask if share == 1 else self.single_mask
        results = [
            read(*self._decode(embedding, finer, positions, chunk)) for chunk in corners.split(step)
        ]
        masks, qualities = map(torch.cat, zip(*results, strict=True))
        masks = (
            masks.view(-1, *size, *[2] * 4).permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(1, 3)
        )
        return masks - self.margin * math.log2(share), qualities

    def output_tokens(self) -> Tensor:
        return torch.cat([self.decoder.iou_token.weight, self.decoder.mask_tokens.weight])

    def single_mask(self, outputs: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map output tokens (n, T, D) and pixels (n, P, C) to logits (n, P) and IoUs (n,)."""
        weights = self.decoder.output_hypernetworks_mlps[0](outputs[:, 1])
        qualities = self.decoder.iou_prediction_head(outputs[:, 0])[:, 0]
        return (pixels @ weights[..., None])[..., 0], qualities

    def usual_mask(self, outputs: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The same, as transformers chooses it."""
        return self.single_mask(outputs, pixels)

    def _decode(
        self, embedding: Tensor, finer: Sequence[Tensor], positions: Tensor, corners: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens, from the IoU's on, and the pixels, with no reordering of maps."""
        decoder, count, outputs = self.decoder, len(corners), self.output_tokens()
        tokens = torch.cat([outputs.expand(count, -1, -1), corners], dim=1)[:, None]
        tokens, grid = decoder.transformer(
            tokens, embedding.expand(count, -1, -1, -1), positions, attention_similarity=None
        )
        grid = _upscale(grid[:, 0], decoder.upscale_conv1)
        grid = F.gelu(_norm(grid + finer[0] if finer else grid, decoder.upscale_layer_norm))
        grid = _upscale(grid, decoder.upscale_conv2, "none" if finer else "gelu")
        grid = F.gelu(grid + finer[1]) if finer else grid  # (n, hw, 4, 4, D / 8)
        return tokens[:, 0, len(outputs) - 1 - decoder.num_mask_tokens :], grid.flatten(1, 3)


def _by_patch(finer: Tensor, level: int) -> Tensor:
    """Order a map (C, H, W) as `level` calls of `_upscale` do: (hw, 4, C) or (hw, 4, 4, C)."""
    grid = finer.permute(1, 2, 0)
    for _ in range(level):
        grid = grid.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2, 3)
    return grid.flatten(0, 1)


def _upscale(x: Tensor, layer: nn.ConvTranspose2d, activation: Activation = "none") -> Tensor:
    """Map (..., in) to its 2 x 2 finer pixels, (..., 4, out)."""
    assert layer.bias is not None
    product = Dense(layer.weight.permute(2, 3, 1, 0).flatten(0, 2), layer.bias.repeat(4))
    return linear(x, product, activation).unflatten(-1, (4, -1))


def _norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    return F.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


class Network(nn.Module):
    """One box per image, the whole of it: what is timed and counted when there are no prompts."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        whole = images.new_tensor([[0, 0, 1, 1]])
        by_image = zip(
            *(maps.split(1) for maps in by_name(self.backbone(images)).values()), strict=True
        )
        masks = [self.head(maps, whole)[0] for maps in by_image]
        return {"pred_masks": torch.stack(masks)}
