"""The parts of transformers' SAM 2 that differ from SAM's, for a square of any size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.errors import InputError
from token_adapter.ops.linear import Dense, convolve, linear
from token_adapter.projects.sam.network import Head


class HieraTower(nn.Module):
    """The image encoder, with the decoder's layers that see only the image."""

    def __init__(self, sam: Any) -> None:
        super().__init__()
        vision, decoder = sam.vision_encoder, sam.mask_decoder
        if sorted(vision.neck.fpn_top_down_levels) != [2, 3] or vision.config.fpn_kernel_size != 1:
            raise InputError("MODEL.WEIGHTS: this SAM 2 has another neck than the published ones")
        self.hiera, self.laterals = vision.backbone, vision.neck.convs  # the coarsest first
        self.narrowing = nn.ModuleList([decoder.conv_s1, decoder.conv_s0])
        self.no_memory = sam.no_memory_embedding
        del decoder.conv_s0, decoder.conv_s1
        # The last stage's stride, and the side of the first stage's window of positions.
        self.patch = self.hiera.config.patch_stride[0] * max(
            8, self.hiera.pos_embed_window.shape[2]
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalised (B, 3, H, W) to maps (B, C, h, w) at strides of 16, 8 and 4."""
        hiera = self.hiera
        grid = hiera.patch_embed(images).contiguous()
        grid = grid + self._positions(int(grid.shape[1]), int(grid.shape[2]))
        stages: list[Tensor] = []
        for index, block in enumerate(hiera.blocks):
            grid = block(grid)
            if index in hiera.stage_ends:
                stages.insert(0, grid)
        coarsest, embedding = map(convolve, stages[:2], self.laterals)
        above = F.interpolate(coarsest.permute(0, 3, 1, 2), scale_factor=2.0).permute(0, 2, 3, 1)
        finer = map(_through_both, stages[2:], self.laterals[2:], self.narrowing)
        maps = (level.permute(0, 3, 1, 2) for level in (embedding + above + self.no_memory, *finer))
        return dict(zip(("tokens", "res3", "res2"), maps, strict=True))

    def _positions(self, height: int, width: int) -> Tensor:
        whole = F.interpolate(self.hiera.pos_embed, (height, width), mode="bicubic")
        window = self.hiera.pos_embed_window
        side = int(window.shape[2])
        return (whole + window.repeat(1, 1, height // side, width // side)).permute(0, 2, 3, 1)


def _through_both(grid: Tensor, first: Any, second: Any) -> Tensor:
    """Two 1 x 1 convolutions are one, which spares the wide map between them."""
    weight = second.weight.flatten(1)
    return linear(grid, Dense(weight @ first.weight.flatten(1), weight @ first.bias + second.bias))


class HieraHead(Head):
    margin, closeness = 1.4, 0.75

    def output_tokens(self) -> Tensor:
        return torch.cat([self.decoder.obj_score_token.weight, super().output_tokens()])

    def usual_mask(self, outputs: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Where the single mask is unstable, SAM 2 takes the best of its alternatives."""
        decoder = self.decoder
        if not decoder.dynamic_multimask_via_stability:
            return self.single_mask(outputs, pixels)
        networks = enumerate(decoder.output_hypernetworks_mlps, start=1)
        weights = torch.stack([network(outputs[:, token]) for token, network in networks], dim=1)
        masks, qualities = decoder._dynamic_multimask_via_stability(
            (weights @ pixels.transpose(1, 2))[:, None, :, None],
            decoder.iou_prediction_head(outputs[:, 0])[:, None],
        )
        return masks.flatten(1), qualities.flatten()
