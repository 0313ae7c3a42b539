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
    xs: tl.tensor,  # (B, queries, HEADS, POINTS), like ys and weights
    ys: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,  # (B, queries, HEADS, DEPTH)
    tokens: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    POINTS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STEP: tl.constexpr = 1,
    # With 2 or 4, `xs` is (B, queries, 3, HEADS, POINTS): x offsets, y offsets and logits. `ys`
    # holds centres or boxes (B, queries, REFERENCE), and a box is SPAN offsets wide.
    REFERENCE: tl.constexpr = 0,
    SPAN: tl.constexpr = 1,
) -> None:
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    query = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None, None]
    step, depth = tl.arange(0, STEP)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    row = image * queries + tl.minimum(query, queries - 1)
    values += (image * tokens * HEADS + head) * DEPTH
    if REFERENCE:
        reference = ys + row * REFERENCE
        centre_x, centre_y = tl.load(reference), tl.load(reference + 1)
        if REFERENCE == 4:
            unit_x, unit_y = tl.load(reference + 2) / SPAN, tl.load(reference + 3) / SPAN
        x_row = xs + (row * 3 * HEADS + head) * POINTS + step
        y_row, weight_row = x_row + HEADS * POINTS, x_row + 2 * HEADS * POINTS
        peaks = tl.load(weight_row).to(tl.float32)
        for point in tl.static_range(STEP, POINTS, STEP):
            peaks = tl.maximum(peaks, tl.load(weight_row + point).to(tl.float32))
        peak = tl.max(peaks, 1, keep_dims=True)
    else:
        first = (row * HEADS + head) * POINTS + step
        x_row, y_row, weight_row = xs + first, ys + first, weights + first

    total = tl.zeros([BLOCK_Q, STEP, BLOCK_D], tl.float32)
    mass = tl.zeros([BLOCK_Q, STEP, 1], tl.float32)
    for point in range(0, POINTS, STEP):  # the points of one step share a level
        height = tl.load(levels + point).to(tl.int32)
        width = tl.load(levels + HEADS * POINTS + point).to(tl.int32)
        start = tl.load(levels + 2 * HEADS * POINTS + point).to(tl.int32)
        weight = tl.load(weight_row + point).to(tl.float32)
        x, y = tl.load(x_row + point).to(tl.float32), tl.load(y_row + point).to(tl.float32)
        if REFERENCE:
            weight = tl.exp(weight - peak)
            mass += weight
            if REFERENCE == 4:
                x, y = (centre_x + x * unit_x) * width, (centre_y + y * unit_y) * height
            else:
                x, y = x + centre_x * width, y + centre_y * height
        x, y = x - 0.5, y - 0.5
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
    result = tl.sum(total, 1, keep_dims=True)
    if REFERENCE:
        result /= tl.sum(mass, 1, keep_dims=True)
    target, mask = (
        output + (row * HEADS + head) * DEPTH + depth,
        (query < queries) & (depth < DEPTH),
    )
    tl.store(target, result.to(output.dtype.element_ty), mask=mask)


def constants(
    many: bool, heads: int, depth: int, points: int, per_level: int = 1
) -> tuple[dict, dict]:
    """Return the constants and options, for `points` in all, in runs of `per_level`."""
    queries, step, warps = TILES[many]
    sizes = {"HEADS": heads, "DEPTH": depth, "POINTS": points, "STEP": math.gcd(step, per_level)}
    sizes["BLOCK_Q"] = queries * step // sizes["STEP"]
    sizes["BLOCK_D"] = triton.next_power_of_2(depth)
    return sizes, {"num_warps": warps, "num_stages": 1}


def launch(
    values: Tensor, levels: Tensor, x: Tensor, y: Tensor, weights: Tensor, many: bool
) -> Tensor:
    """Sample `values` (B, S, H, D) at points (B, Q, H, L * P). Returns (B, Q, H * D)."""
    sizes, options = constants(many, values.shape[2], values.shape[3], x.shape[3])
    points = [part.float().contiguous() for part in (x, y, weights)]
    return _run(values, levels, points, sizes | options)


def launch_offsets(
    values: Tensor, levels: Tensor, offsets: Tensor, references: Tensor, per_level: int, many: bool
) -> Tensor:
    """The same, from offsets and logits (B, Q, 3 H L P) and references (B, Q, 2 or 4)."""
    sizes, options = constants(many, values.shape[2], values.shape[3], levels.shape[2], per_level)
    sizes |= {"REFERENCE": references.shape[2], "SPAN": 2 * per_level}
    offsets = offsets.contiguous()
    references = references.float().expand(len(offsets), -1, -1).contiguous()
    return _run(values, levels, [offsets, references, offsets], sizes | options)


def _run(values: Tensor, levels: Tensor, points: list[Tensor], settings: dict) -> Tensor:
    output = _output(values, levels, points[0])
    batch, queries, _ = output.shape
    programs = triton.cdiv(queries, settings["BLOCK_Q"]), values.shape[2], batch
    with torch.cuda.device_of(values):
        deformable_kernel[programs](
            values.contiguous(), levels, *points, output, values.shape[1], queries, **settings
        )
    return output


def _output(values: Tensor, levels: Tensor, points: Tensor, *_: object) -> Tensor:
    return values.new_empty(*points.shape[:2], values.shape[2] * values.shape[3])


operator = torch.library.custom_op("token_adapter::deformable", launch, mutates_args=())
operator.register_fake(_output)
offsets_operator = torch.library.custom_op(
    "token_adapter::deformable_offsets", launch_offsets, mutates_args=()
)
offsets_operator.register_fake(_output)
