"""Multi-scale deformable sampling in one pass, with no per-level copies.

Each program takes neighbouring queries of one head, which read neighbouring pixels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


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
) -> None:
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    query = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    depth = tl.arange(0, BLOCK_D)[None, :]
    is_query = query < queries
    row = (image * queries + query) * HEADS + head
    values += (image * tokens * HEADS + head) * DEPTH

    total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for point in range(POINTS):
        height = tl.load(levels + point).to(tl.int32)
        width = tl.load(levels + HEADS * POINTS + point).to(tl.int32)
        start = tl.load(levels + 2 * HEADS * POINTS + point)
        own = row * POINTS + point
        weight = tl.load(weights + own, mask=is_query, other=0.0)
        x = tl.load(xs + own, mask=is_query, other=0.0) - 0.5
        y = tl.load(ys + own, mask=is_query, other=0.0) - 0.5
        left, top = tl.floor(x), tl.floor(y)
        for corner in tl.static_range(4):
            column, line = left + corner % 2, top + corner // 2
            # Compared as floats, so that a point far outside cannot wrap around.
            inside = is_query & (column >= 0) & (column < width) & (line >= 0) & (line < height)
            pixel = start + line.to(tl.int32) * width + column.to(tl.int32)
            where = values + pixel[:, None] * (HEADS * DEPTH) + depth
            value = tl.load(where, mask=inside[:, None] & (depth < DEPTH), other=0.0)
            share = weight * (1 - tl.abs(x - column)) * (1 - tl.abs(y - line))
            total += share[:, None] * value.to(tl.float32)
    mask = is_query[:, None] & (depth < DEPTH)
    tl.store(output + row[:, None] * DEPTH + depth, total.to(output.dtype.element_ty), mask=mask)


def constants(many: bool, heads: int, depth: int, points: int) -> tuple[dict, dict]:
    """Return the constants and options. Few queries get small programs, to fill the GPU."""
    sizes = {"HEADS": heads, "DEPTH": depth, "POINTS": points, "BLOCK_Q": 64 if many else 8}
    sizes["BLOCK_D"] = triton.next_power_of_2(depth)
    return sizes, {"num_warps": 4 if many else 1, "num_stages": 1}


def launch(
    values: Tensor, levels: Tensor, x: Tensor, y: Tensor, weights: Tensor, many: bool
) -> Tensor:
    """Sample `values` (B, S, H, D) at points (B, Q, H, L * P). Returns (B, Q, H * D)."""
    batch, queries, heads, points = x.shape
    output = _output(values, x)
    sizes, options = constants(many, heads, values.shape[3], points)
    with torch.cuda.device_of(values):
        deformable_kernel[triton.cdiv(queries, sizes["BLOCK_Q"]), heads, batch](
            values.contiguous(),
            levels,
            *(part.float().contiguous() for part in (x, y, weights)),
            output,
            values.shape[1],
            queries,
            **sizes,
            **options,
        )
    return output


def _output(values: Tensor, x: Tensor) -> Tensor:
    return values.new_empty(*x.shape[:2], values.shape[2] * values.shape[3])


operator = torch.library.custom_op("token_adapter::deformable", launch, mutates_args=())
operator.register_fake(lambda values, levels, x, *_: _output(values, x))
