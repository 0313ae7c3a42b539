"""`paper`: the published injector and ejector. On Swin, each unshifted window is one grid.

Shapes: G grids of h x w = N tokens with C channels, of which kh x kw = K are kept.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.backend import reduction_work, without_autocast
from token_adapter.ops.rows import sum_rows, take_rows
from token_adapter.ops.sizes import are_free, at_most, length, share_of
from token_adapter.ops.windows import Size
from token_adapter.reduction.shrunk import Block, Shrunk, Site, TokenMap

NORMAL, UNIQUE, REPRESENTATIVE = 0, 1, 2
_NO_MATCH = -2.0  # below every cosine


@dataclass(frozen=True)
class Injection:
    tokens: Tensor  # (G, kh, kw, C)
    labels: Tensor  # (G, h, w): NORMAL, UNIQUE or REPRESENTATIVE
    destination: Tensor  # (G, N): the reduced token that each original one went into
    similarity: Tensor  # (G, N, K): cosine of each original token and each reduced one
    kept: Tensor  # (G, K): the original token in each reduced one's place


def kept_lines(lines: int, ratio: float) -> int:
    return lines - at_most(share_of(lines, ratio, least=0), lines - 1)


def inject(
    grids: Tensor, r: tuple[float, float], rp: tuple[float, float], real: Tensor
) -> Injection:
    """Remove the lowest-scoring rows and columns of `grids` (G, h, w, C).

    `real` (G, h, w) is false on padding, which must be whole lines at the bottom and right.
    """
    count, (_, width, channels) = length(grids.shape[0]), map(int, grids.shape[1:])
    scores = grids.detach().amax(dim=3).masked_fill(~real, -torch.inf)
    row_labels, rows = _label_lines(scores.amax(dim=2), r[0], rp[0])
    column_labels, columns = _label_lines(scores.amax(dim=1), r[1], rp[1])
    labels = torch.minimum(row_labels[:, :, None], column_labels[:, None, :])
    kept = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)  # (G, K)

    tokens, real, flat_labels = grids.flatten(1, 2).float(), real.flatten(1), labels.flatten(1)
    survivors, kept_real = take_rows(tokens, kept), real.gather(1, kept)
    receives = kept_real & (flat_labels.gather(1, kept) == REPRESENTATIVE)
    nearest = _cosine(tokens, survivors, receives).argmax(dim=2)
    survivor_numbers = torch.arange(kept.shape[1], device=grids.device).expand_as(kept)
    destination = nearest.scatter(1, kept, survivor_numbers)

    # Padding is summed into a spare row, which is then dropped.
    spare = int(kept.shape[1])
    target = destination.masked_fill(~real, spare)
    sizes = sum_rows(torch.ones_like(tokens[..., :1]), target, spare + 1)[:, :spare]
    reduced = sum_rows(tokens, target, spare + 1)[:, :spare] / sizes.clamp(min=1)
    return Injection(
        reduced.to(grids.dtype).view(count, rows.shape[1], columns.shape[1], channels),
        labels,
        destination,
        _cosine(tokens, reduced, kept_real),
        kept,
    )


def eject(outputs: Tensor, injection: Injection, threshold: float = 1.0) -> Tensor:
    """Restore `outputs` (G, kh, kw, C) to (G, h, w, C).

    Each position takes its most similar reduced token or, with a threshold below 1, the mean of
    that token and all others that reach the threshold.
    """
    table, similarity = outputs.flatten(1, 2), injection.similarity
    if similarity.shape[1] == similarity.shape[2]:
        # Nothing was removed. Matching would swap equal tokens, whose outputs differ by position.
        restored = take_rows(table, injection.destination)
    elif threshold >= 1:
        restored = take_rows(table, similarity.argmax(dim=2))
    else:
        chosen = (similarity >= threshold).to(table.dtype)
        chosen = chosen.scatter(2, similarity.argmax(dim=2, keepdim=True), 1.0)
        restored = (chosen / chosen.sum(dim=2, keepdim=True)) @ table
    return restored.view(*injection.labels.shape, -1)


def _label_lines(scores: Tensor, ratio: float, representative: float) -> tuple[Tensor, Tensor]:
    """Map line scores (G, n) to their labels (G, n) and the kept lines in order (G, k)."""
    lines = int(scores.shape[1])
    keep = kept_lines(lines, ratio)
    index = torch.arange(lines, device=scores.device)
    # Counting the lines ahead is a stable sort that also exports to ONNX.
    score, other = scores[:, :, None], scores[:, None, :]
    rank = ((other > score) | ((other == score) & (index < index[:, None]))).sum(dim=2)
    labels = (rank < keep).long() + (rank < max(1, round(keep * representative))).long()
    kept_so_far = (rank < keep).long().cumsum(dim=1)
    return labels, (kept_so_far[:, None, :] <= index[:keep, None]).sum(dim=2)


def _cosine(tokens: Tensor, targets: Tensor, allowed: Tensor) -> Tensor:
    """Compare (G, N, C) with those of (G, K, C) that are `allowed` (G, K). Returns (G, N, K)."""
    tokens, targets = tokens.detach(), targets.detach()
    with without_autocast(tokens):
        products = tokens @ F.normalize(targets, dim=2).transpose(1, 2)
    lengths = torch.linalg.vector_norm(tokens, dim=2, keepdim=True).clamp(min=1e-12)
    return (products / lengths).masked_fill(~allowed[:, None, :], _NO_MATCH)


def split_windows(grid: Tensor, window: Size) -> Tensor:
    """Pad (B, H, W, C) with zeros and cut it into (B * windows, wh, ww, C)."""
    below, right = -length(grid.shape[1]) % window[0], -length(grid.shape[2]) % window[1]
    if are_free() or below or right:
        grid = F.pad(grid, (0, 0, 0, right, 0, below))
    tiles = grid.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return tiles.transpose(2, 3).flatten(0, 2)


def join_windows(windows: Tensor, size: Size) -> Tensor:
    """Undo `split_windows` for a grid of `size`."""
    _, height, width, channels = map(int, windows.shape)
    down, across = -(-size[0] // height), -(-size[1] // width)
    tiles = windows.reshape(-1, down, across, height, width, channels).transpose(2, 3)
    return tiles.reshape(-1, down * height, across * width, channels)[:, : size[0], : size[1]]


@dataclass(eq=False)
class Injected(Shrunk):
    site: Site
    size: Size  # of the smaller grid
    injection: Injection
    window: Size  # the smaller one; under global attention, the whole smaller grid

    def run(self, block: Block, tokens: Tensor) -> Tensor:
        if self.site.window is None:
            return block.on_grid(tokens, self.size, cells=self.injection.kept)
        return block.on_grid(tokens, self.size, self.window)

    def restore(self) -> Tensor:
        return self.spread(self.tokens)

    def spread(self, values: Tensor) -> Tensor:
        with reduction_work():
            windows = split_windows(values.unflatten(1, self.size), self.window)
            restored = eject(windows, self.injection, self.site.span.eject_threshold)
            return join_windows(restored, self.site.size).flatten(1, 2)

    def token_map(self) -> TokenMap:
        injection = self.injection
        windows, _, kept = injection.similarity.shape
        first = kept * torch.arange(windows, device=self.tokens.device)[:, None]
        numbers = (injection.destination + first).view_as(injection.labels)
        both = join_windows(torch.stack([numbers, injection.labels], dim=3), self.site.size)[0]
        return TokenMap(*both.unbind(dim=2))


def shrink_paper(tokens: Tensor, site: Site) -> Injected:
    grid, window = tokens.unflatten(1, site.size), site.window or site.size
    real = split_windows(torch.ones_like(grid[..., :1]), window)[..., 0] > 0
    injection = inject(split_windows(grid, window), site.span.r, site.span.rp, real)
    kept = int(injection.tokens.shape[1]), int(injection.tokens.shape[2])
    # Padding ranks last, so what survives of it is still at the bottom and right. Cropped here,
    # it comes back as each block's own padding.
    height, width = (
        lines // side * keep + at_most(lines % side, keep)
        for lines, side, keep in zip(site.size, window, kept, strict=True)
    )
    smaller = join_windows(injection.tokens, (height, width)).flatten(1, 2)
    return Injected(smaller, site, (height, width), injection, kept)
