"""The method and Swin's block, written as plainly as possible, for the tests to compare with."""

import torch
from torch.nn import functional as F


def cosine(a, b):
    return float(a @ b / max(float(a.norm() * b.norm()), 1e-30))


def line_labels(scores, ratio, representative):
    keep = max(1, len(scores) - round(len(scores) * ratio))
    ranking = sorted(range(len(scores)), key=lambda line: (-scores[line], line))
    labels = ["normal"] * len(scores)
    for rank, line in enumerate(ranking[:keep]):
        labels[line] = "representative" if rank < max(1, round(keep * representative)) else "unique"
    return labels


def inject(grid, r, rp, real_size=None):
    """Reduce (h, w, C), of which `real_size` is not padding.

    Returns the reduced grid, which of its tokens are real, and a function that ejects.
    """
    height, width, _ = grid.shape
    real_height, real_width = real_size or (height, width)
    real = [(y, x) for y in range(real_height) for x in range(real_width)]

    def best(axis, line):
        return max((float(grid[p].max()) for p in real if p[axis] == line), default=-float("inf"))

    rows = line_labels([best(0, y) for y in range(height)], r[0], rp[0])
    columns = line_labels([best(1, x) for x in range(width)], r[1], rp[1])
    kept = [
        (y, x) for y in range(height) for x in range(width) if "normal" not in (rows[y], columns[x])
    ]
    members = {p: [grid[p]] for p in kept}
    takers = [p for p in kept if p in real and rows[p[0]] == columns[p[1]] == "representative"]
    for p in real:
        if p not in kept:
            members[max(takers, key=lambda q: cosine(grid[p], grid[q]))].append(grid[p])
    reduced = [torch.stack(members[p]).mean(dim=0) for p in kept]
    shape = height - rows.count("normal"), width - columns.count("normal")

    def eject(outputs, threshold=1.0):
        outputs, restored = outputs.flatten(0, 1), torch.zeros_like(grid)
        for p in real:
            scores = {i: cosine(grid[p], reduced[i]) for i, q in enumerate(kept) if q in real}
            chosen = {max(scores, key=scores.get)}
            chosen |= {i for i, score in scores.items() if threshold < 1 and score >= threshold}
            if len(kept) == height * width:
                chosen = {kept.index(p)}
            restored[p] = outputs[sorted(chosen)].mean(dim=0)
        return restored

    is_real = torch.tensor([p in real for p in kept]).view(shape)
    return torch.stack(reduced).view(*shape, -1), is_real, eject


def window_attention(normed, block, window, shift, table):
    """Attend within windows of a padded grid (H, W, C), one token at a time."""
    height, width, channels = normed.shape
    heads = table.shape[1]
    q, k, v = block.attn.qkv(normed).view(height, width, 3, heads, -1).unbind(dim=2)
    rolled = {
        (y, x): ((y - shift[0]) % height, (x - shift[1]) % width)
        for y in range(height)
        for x in range(width)
    }
    result = torch.zeros(height, width, channels)
    for p, (y, x) in rolled.items():
        logits, values = [], []
        for other, (v_y, v_x) in rolled.items():
            if (y // window[0], x // window[1]) != (v_y // window[0], v_x // window[1]):
                continue
            row = (y - v_y + window[0] - 1) * (2 * window[1] - 1) + x - v_x + window[1] - 1
            wrapped = any((p[i] < shift[i]) != (other[i] < shift[i]) for i in (0, 1))
            product = (q[p] * k[other]).sum(dim=1) / (channels // heads) ** 0.5
            logits.append(product + table[row] - 100 * wrapped)
            values.append(v[other])
        result[p] = (
            (torch.stack(logits).softmax(0)[..., None] * torch.stack(values)).sum(0).flatten()
        )
    return result


def pad_to(grid, window):
    return F.pad(grid, (0, 0, 0, -grid.shape[1] % window[1], 0, -grid.shape[0] % window[0]))


def finish_block(tokens, attended, block):
    tokens = tokens + block.attn.proj(attended)
    return tokens + block.mlp(block.norm2(tokens))


def paper_span(grid, blocks, r, rp, threshold=1.0):
    """Reduce each window of (H, W, C), run `blocks` with padding kept as padding, and restore."""
    side, (height, width, _) = blocks[0].window, grid.shape
    padded = pad_to(grid, (side, side))
    windows = [
        [
            inject(
                padded[y : y + side, x : x + side],
                r,
                rp,
                (min(side, height - y), min(side, width - x)),
            )
            for x in range(0, width, side)
        ]
        for y in range(0, height, side)
    ]
    tokens, real = (
        torch.cat([torch.cat([one[part] for one in row], dim=1) for row in windows])
        for part in (0, 1)
    )
    kh, kw = windows[0][0][1].shape
    for block in blocks:
        table = block.attn.relative_position_bias_table.t().view(1, -1, 2 * side - 1, 2 * side - 1)
        table = F.interpolate(table, (2 * kh - 1, 2 * kw - 1), mode="bilinear")[0].flatten(1).t()
        shift = (kh // 2, kw // 2) if block.shift else (0, 0)
        normed = block.norm1(tokens) * real[..., None]
        tokens = finish_block(
            tokens, window_attention(normed, block, (kh, kw), shift, table), block
        )
    restored = [
        [
            eject(tokens[i * kh : (i + 1) * kh, j * kw : (j + 1) * kw], threshold)
            for j, (_, _, eject) in enumerate(row)
        ]
        for i, row in enumerate(windows)
    ]
    return torch.cat([torch.cat(row, dim=1) for row in restored])[:height, :width]
