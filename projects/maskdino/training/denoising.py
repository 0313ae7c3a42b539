"""Denoising queries: noisy copies of the targets, which the decoder learns to put right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.projects.maskdino.training.losses import Pairs, Target


class NoisyQueries(NamedTuple):
    """D queries per image: `groups` copies of its targets, each padded to the longest list."""

    content: Tensor  # (B, D, C)
    boxes: Tensor  # (B, D, 4)
    pairs: list[Pairs]
    groups: int

    def visibility(self, others: int) -> Tensor:
        """Say which queries each may attend to, with `others` ordinary ones after the noisy.

        The noisy queries hold the answers, so each group is seen by itself alone.
        """
        count = self.boxes.shape[1]
        index = torch.arange(count + others, device=self.boxes.device)
        group = (index // (count // self.groups)).clamp(max=self.groups)
        return (group[:, None] == group) | (group == self.groups)


def make_noisy_queries(
    targets: Sequence[Target], embedding: nn.Embedding, budget: int, noise: float
) -> NoisyQueries:
    device = embedding.weight.device
    longest = max(1, *(len(target.classes) for target in targets))
    groups = max(1, budget // longest)
    shape = len(targets), groups, longest
    classes = torch.zeros(shape, dtype=torch.long, device=device)
    boxes = torch.zeros(*shape, 4, device=device)
    used = torch.zeros(*shape, 1, device=device)
    pairs = []
    for image, target in enumerate(targets):
        count = len(target.classes)
        classes[image, :, :count], boxes[image, :, :count] = target.classes, target.boxes
        used[image, :, :count] = 1
        indices = torch.arange(count, device=device)
        starts = longest * torch.arange(groups, device=device)
        pairs.append(Pairs((starts[:, None] + indices).flatten(), indices.repeat(groups)))

    swapped = torch.rand(shape, device=device) < noise / 2
    classes = torch.where(swapped, torch.randint_like(classes, embedding.num_embeddings), classes)
    reach = torch.cat([boxes[..., 2:] / 2, boxes[..., 2:]], dim=3)
    boxes = (boxes + noise * reach * (2 * torch.rand_like(boxes) - 1)).clamp(0, 1)
    content = (embedding(classes) * used).flatten(1, 2)
    return NoisyQueries(content, torch.where(used > 0, boxes, 0.5).flatten(1, 2), pairs, groups)
