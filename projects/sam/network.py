"""The parts of transformers' SAM, as functions of tensors, for a square of any size.

Shapes: a grid of h x w patches, D channels, n boxes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.d2.checkpoints.hub import tune_linear_layers
from token_adapter.ops.linear import Activation, Dense, convolve, linear

GPU_BOXES_AT_ONCE = 32  # on a CPU, one box's temporaries already fill the cache


class Tower(nn.Module):
    """The image encoder. Its own `forward` takes one size only."""

    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.vision, self.patch = vision, vision.config.patch_size

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised (B, 3, H, W) to the embedding (B, D, h, w)."""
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


class Head(nn.Module):
    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.positions = sam.shared_image_embedding
        self.prompt_encoder, self.decoder = sam.prompt_encoder, sam.mask_decoder
        tune_linear_layers(self.decoder)

    def forward(self, embedding: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Map (1, D, h, w) and corners (n, 4), as shares of the square, to one mask each.

        Returns the logits (n, 4h, 4w) and the IoU that the model expects of them, (n,).
        """
        y, x = (
            (torch.arange(side, device=boxes.device) + 0.5) / side for side in embedding.shape[2:]
        )
        centres = torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2)
        positions = self.positions(centres).permute(2, 0, 1)[None]
        encoder = self.prompt_encoder
        corners = encoder(None, None, encoder.input_image_size * boxes[None], None)[0][0]
        embedding = embedding + encoder.no_mask_embed.weight[..., None, None]
        step = 1 if boxes.is_cpu else GPU_BOXES_AT_ONCE
        results = [self._decode(embedding, positions, some) for some in corners.split(step)]
        masks, qualities = map(torch.cat, zip(*results, strict=True))
        return masks, qualities

    def _decode(self, embedding: Tensor, positions: Tensor, corners: Tensor) -> tuple[Tensor, ...]:
        """The decoder's own `forward` copies its maps to channels first and back, several times."""
        decoder, count = self.decoder, len(corners)
        outputs = torch.cat([decoder.iou_token.weight, decoder.mask_tokens.weight])
        tokens = torch.cat([outputs.expand(count, -1, -1), corners], dim=1)[:, None]
        tokens, grid = decoder.transformer(
            tokens, embedding.expand(count, -1, -1, -1), positions, attention_similarity=None
        )
        grid = _norm(_upscale(grid[:, 0], decoder.upscale_conv1), decoder.upscale_layer_norm)
        grid = _upscale(F.gelu(grid), decoder.upscale_conv2, "gelu")  # (n, hw, 4, 4, D / 8)
        weights = decoder.output_hypernetworks_mlps[0](tokens[:, 0, 1])
        masks = (grid.flatten(1, 3) @ weights[..., None]).view(
            count, *embedding.shape[2:], *[2] * 4
        )
        masks = masks.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(1, 3)
        return masks, decoder.iou_prediction_head(tokens[:, 0, 0])[:, 0]


def _upscale(x: Tensor, layer: nn.ConvTranspose2d, activation: Activation = "none") -> Tensor:
    """Map (..., in) to its 2 x 2 finer places, (..., 4, out)."""
    assert layer.bias is not None
    product = Dense(layer.weight.permute(2, 3, 1, 0).flatten(0, 2), layer.bias.repeat(4))
    return linear(x, product, activation).unflatten(-1, (4, -1))


def _norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    return F.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


class Network(nn.Module):
    """One box per image, the whole of it: what is timed and counted when there are no prompts."""

    def __init__(self, backbone: Tower, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        whole = images.new_tensor([[0, 0, 1, 1]])
        masks = [self.head(one, whole)[0] for one in self.backbone(images).split(1)]
        return {"pred_masks": torch.stack(masks)}
