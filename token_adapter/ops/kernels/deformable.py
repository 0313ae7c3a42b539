"""Multi-scale deformable sampling in one pass, with no per-level copies.

Each program takes neighbouring queries of one head, which read neighbouring pixels.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# Queries per program, points per step and warps. Few queries get small programs, to fill the GPU.
TILES = {True: (32, 1, 4), False: (8, 1, 1)}


@triton.jit(do_not_specialize=["tokens", "queries"])
def deformable_kernel(
    values: tl.tensor,  # (B, tokens, HEADS, DEPTH)
    levels: tl.tensor,  # (3, HEADS, POINTS): the height, width and start of each point's level
    offsets: tl.tensor,  # (B, queries, 3, HEADS, POINTS): x offsets, y offsets and logits
    references: tl.tensor,  # (B, queries, REFERENCES, COORDINATES): centres or boxes
    output: tl.tensor,  # (B, queries, HEADS, DEPTH)
    tokens: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    POINTS: tl.constexpr,
    PER_LEVEL: tl.constexpr,
    REFERENCES: tl.constexpr,  # of a query: one, or one per level
    COORDINATES: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    query = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None, None]
    step, depth = tl.arange(0, STEP)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    row = image * queries + tl.minimum(query, queries - 1)
    values += (image * tokens * HEADS + head) * DEPTH
    x_row = offsets + (row * 3 * HEADS + head) * POINTS + step
    y_row, logit_row = x_row + HEADS * POINTS, x_row + 2 * HEADS * POINTS
    peaks = tl.load(logit_row).to(tl.float32)
    for point in tl.static_range(STEP, POINTS, STEP):
        peaks = tl.maximum(peaks, tl.load(logit_row + point).to(tl.float32))
    peak = tl.max(peaks, 1, keep_dims=True)

    total = tl.zeros([BLOCK_Q, STEP, BLOCK_D], tl.float32)
    mass = tl.zeros([BLOCK_Q, STEP, 1], tl.float32)
    for point in range(0, POINTS, STEP):  # the points of one step share a level
        height = tl.load(levels + point).to(tl.int32)
        width = tl.load(levels + HEADS * POINTS + point).to(tl.int32)
        start = tl.load(levels + 2 * HEADS * POINTS + point).to(tl.int32)
        weight = tl.exp(tl.load(logit_row + point).to(tl.float32) - peak)
        mass += weight
        x, y = tl.load(x_row + point).to(tl.float32), tl.load(y_row + point).to(tl.float32)
        reference = references + (row * REFERENCES + point // PER_LEVEL % REFERENCES) * COORDINATES
        if COORDINATES == 4:
            x *= tl.load(reference + 2) * width / (2 * PER_LEVEL)
            y *= tl.load(reference + 3) * height / (2 * PER_LEVEL)
        x, y = x + tl.load(reference) * width - 0.5, y + tl.load(reference + 1) * height - 0.5
        left, top = tl.floor(x), tl.floor(y)
        for corner in tl.static_range(4):
            column, line = left + corner % 2, top + corner // 2
            # Compared as floats, so that a point far outside cannot wrap around.
            inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
            pixel = start + line.to(tl.int32) * width + column.to(tl.int32)
            where = values + pixel.to(tl.int64) * (HEADS * DEPTH) + depth
            value = tl.load(where, mask=inside & (depth < DEPTH), other=0.0)
            share = weight * (1 - tl.abs(x - column)) * (1 - tl.abs(y - line))
            total += share * value.to(tl.float32)
    result = tl.sum(total, 1, keep_dims=True) / tl.sum(mass, 1, keep_dims=True)
    target = output + (row * HEADS + head) * DEPTH + depth
    tl.store(target, result.to(output.dtype.element_ty), mask=(query < queries) & (depth < DEPTH))


def constants(many: bool, heads: int, depth: int, points: int, per_level: int) -> tuple[dict, dict]:
    """Return the constants and options, for `points` in all, in runs of `per_level`."""
    queries, step, warps = TILES[many]
    sizes = {"HEADS": heads, "DEPTH": depth, "POINTS": points, "PER_LEVEL": per_level}
    sizes["STEP"] = math.gcd(step, per_level)
    sizes["BLOCK_Q"] = queries * step // sizes["STEP"]
    sizes["BLOCK_D"] = triton.next_power_of_2(depth)
    return sizes, {"num_warps": warps, "num_stages": 1}


def launch_offsets(
    values: Tensor, levels: Tensor, offsets: Tensor, references: Tensor, per_level: int, many: bool
) -> Tensor:
    """Sample `values` (B, S, H, D) as `KernelSampler.from_offsets` says. Returns (B, Q, H D)."""
    (batch, tokens, heads, depth), queries = values.shape, offsets.shape[1]
    references = references if references.dim() == 4 else references[:, :, None]
    references = references.float().expand(batch, -1, -1, -1).contiguous()
    sizes, options = constants(many, heads, depth, levels.shape[2], per_level)
    sizes |= {"REFERENCES": references.shape[2], "COORDINATES": references.shape[3]}
    output = _output(values, levels, offsets)
    tensors = values.contiguous(), levels, offsets.contiguous(), references, output
    programs = triton.cdiv(queries, sizes["BLOCK_Q"]), heads, batch
    with torch.cuda.device_of(values):
        deformable_kernel[programs](*tensors, tokens, queries, **sizes, **options)
    return output


def _output(values: Tensor, levels: Tensor, offsets: Tensor, *_: object) -> Tensor:
    return values.new_empty(*offsets.shape[:2], values.shape[2] * values.shape[3])


operator = torch.library.custom_op("token_adapter::deformable", launch_offsets, mutates_args=())
operator.register_fake(_output)
