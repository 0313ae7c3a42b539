"""Window attention that reads the token table in place.

Each program takes some queries of one window and head. It works out where its slots' tokens lie,
so shift, padding and the lookup of a token's group cost no copy of the grid.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _locate(
    slots: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    WINDOW_H: tl.constexpr,
    WINDOW_W: tl.constexpr,
    ROLLS_FIRST: tl.constexpr,
    GROUPED: tl.constexpr,
) -> tl.tuple:
    """Return each slot's table row, whether it holds a token, its shift region and bias offset."""
    across = tl.cdiv(width, WINDOW_W)
    padded_h, padded_w = tl.cdiv(height, WINDOW_H) * WINDOW_H, across * WINDOW_W
    y = tl.program_id(0) // across * WINDOW_H + slots // WINDOW_W
    x = tl.program_id(0) % across * WINDOW_W + slots % WINDOW_W
    # The lines of the input, from those of the shifted grid. Its size or more is padding.
    if ROLLS_FIRST:
        source_y = tl.where(y < height, (y + shift_y) % height, height)
        source_x = tl.where(x < width, (x + shift_x) % width, width)
    else:
        source_y, source_x = (y + shift_y) % padded_h, (x + shift_x) % padded_w
    real = (slots < WINDOW_H * WINDOW_W) & (source_y < height) & (source_x < width)
    row = (source_y * width + source_x).to(tl.int64)
    if GROUPED:
        row = tl.load(groups + row, mask=real, other=0)
    region = 2 * (y >= padded_h - shift_y).to(tl.int32) + (x >= padded_w - shift_x).to(tl.int32)
    return row, real, region, slots // WINDOW_W * (2 * WINDOW_W - 1) + slots % WINDOW_W


# Sizes are not specialised on, so that a new image size compiles nothing.
@triton.jit(do_not_specialize=["rows", "height", "width", "shift_y", "shift_x"])
def window_attention_kernel(
    qkv: tl.tensor,  # (B, rows, 3, HEADS, DEPTH)
    padding: tl.tensor,  # (3, HEADS, DEPTH)
    bias_table: tl.tensor,  # (HEADS, (2 WINDOW_H - 1) * (2 WINDOW_W - 1))
    groups: tl.tensor,  # (B, height * width), if GROUPED
    output: tl.tensor,  # (B, rows, HEADS, DEPTH)
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    WINDOW_H: tl.constexpr,
    WINDOW_W: tl.constexpr,
    ROLLS_FIRST: tl.constexpr,
    GROUPED: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRODUCTS: tl.constexpr = "ieee",
) -> None:
    SLOTS: tl.constexpr = WINDOW_H * WINDOW_W
    CHANNELS: tl.constexpr = HEADS * DEPTH
    TABLE: tl.constexpr = (2 * WINDOW_H - 1) * (2 * WINDOW_W - 1)
    head, image = tl.program_id(1) % HEADS, tl.program_id(2).to(tl.int64)
    qkv += image * rows * 3 * CHANNELS
    groups += image * height * width
    depth = tl.arange(0, BLOCK_D)[None, :]
    channel, has_channel = head * DEPTH + depth, depth < DEPTH
    padding_k = tl.load(padding + CHANNELS + channel, mask=has_channel, other=0.0)
    padding_v = tl.load(padding + 2 * CHANNELS + channel, mask=has_channel, other=0.0)

    queries = tl.program_id(1) // HEADS * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q_row, q_real, q_region, q_offset = _locate(
        queries, groups, height, width, shift_y, shift_x, WINDOW_H, WINDOW_W, ROLLS_FIRST, GROUPED
    )
    q_mask = q_real[:, None] & has_channel
    q = tl.load(qkv + q_row[:, None] * (3 * CHANNELS) + channel, mask=q_mask, other=0.0)

    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    attended = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for start in range(0, SLOTS, BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        k_row, k_real, k_region, k_offset = _locate(
            keys, groups, height, width, shift_y, shift_x, WINDOW_H, WINDOW_W, ROLLS_FIRST, GROUPED
        )
        first, k_mask = (
            qkv + k_row[:, None] * (3 * CHANNELS) + channel,
            k_real[:, None] & has_channel,
        )
        k = tl.where(k_mask, tl.load(first + CHANNELS, mask=k_mask, other=0.0), padding_k)
        v = tl.where(k_mask, tl.load(first + 2 * CHANNELS, mask=k_mask, other=0.0), padding_v)

        is_slot = (keys < SLOTS)[None, :]
        entry = head * TABLE + TABLE // 2 + q_offset[:, None] - k_offset[None, :]
        bias = tl.load(bias_table + entry, mask=(queries < SLOTS)[:, None] & is_slot, other=0.0)
        logits = tl.dot(q, tl.trans(k), input_precision=PRODUCTS) * scale + bias.to(tl.float32)
        logits += tl.where(q_region[:, None] == k_region[None, :], 0.0, -100.0)
        logits = tl.where(is_slot, logits, -1e30)

        # The softmax is carried along from one block of keys to the next.
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        attended = attended * decay[:, None] + tl.dot(
            weights.to(v.dtype), v, input_precision=PRODUCTS
        )
        peak = new_peak

    target = output + (image * rows + q_row[:, None]) * CHANNELS + channel
    attended = (attended / total[:, None]).to(output.dtype.element_ty)
    if GROUPED:
        tl.atomic_add(target, attended, mask=q_mask, sem="relaxed")
    else:
        tl.store(target, attended, mask=q_mask)


def constants(heads: int, depth: int, window: list[int], rolls_first: bool, grouped: bool) -> dict:
    slots = window[0] * window[1]
    padded_slots = max(16, triton.next_power_of_2(slots))
    return {
        "HEADS": heads,
        "DEPTH": depth,
        "WINDOW_H": window[0],
        "WINDOW_W": window[1],
        "ROLLS_FIRST": rolls_first,
        "GROUPED": grouped,
        "BLOCK_Q": min(64, padded_slots),
        "BLOCK_K": padded_slots if slots <= 64 else 32,  # 144 slots fill 32s better than 64s
        "BLOCK_D": max(16, triton.next_power_of_2(depth)),
    }


OPTIONS = {"num_warps": 4, "num_stages": 2}


def launch(
    qkv: Tensor,
    padding: Tensor | None,
    bias_table: Tensor,
    groups: Tensor | None,
    grid: list[int],
    window: list[int],
    shift: list[int],
    rolls_first: bool,
    scale: float | None,
) -> Tensor:
    """Map (B, T, 3 C) to (B, T, C) or, with `groups`, (B, M, 3 C) to float32 sums (B, M, C)."""
    batch, rows, heads = qkv.shape[0], qkv.shape[1], bias_table.shape[1]
    depth = qkv.shape[2] // (3 * heads)
    output = _output(qkv, groups)
    sizes = constants(heads, depth, window, rolls_first, groups is not None)
    windows = triton.cdiv(grid[0], window[0]) * triton.cdiv(grid[1], window[1])
    programs = windows, heads * triton.cdiv(window[0] * window[1], sizes["BLOCK_Q"]), batch
    with torch.cuda.device_of(qkv):
        window_attention_kernel[programs](
            qkv.contiguous(),
            qkv.new_zeros(qkv.shape[2]) if padding is None else padding.to(qkv.dtype),
            bias_table.t().contiguous(),
            qkv if groups is None else groups.contiguous(),  # never read without groups
            output,
            rows,
            *grid,
            *shift,
            depth**-0.5 if scale is None else scale,
            **sizes,
            **OPTIONS,
        )
    return output


def _output(qkv: Tensor, groups: Tensor | None) -> Tensor:
    shape = *qkv.shape[:2], qkv.shape[2] // 3
    return qkv.new_empty(shape) if groups is None else qkv.new_zeros(shape, dtype=torch.float32)


# The same as an operator, which torch.compile keeps in its graph without looking inside.
operator = torch.library.custom_op("token_adapter::window_attention", launch, mutates_args=())
operator.register_fake(lambda qkv, padding, bias_table, groups, *_: _output(qkv, groups))
