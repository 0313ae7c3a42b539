"""A residual sum, a layer norm and a cast, in one pass over the tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAM_VALUES = 2048


@triton.jit(do_not_specialize=["rows"])
def layer_norm_kernel(
    tokens: tl.tensor,  # (rows, WIDTH), like update and output
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    where, mask = row * WIDTH + channel, (row < rows) & (channel < WIDTH)
    x = tl.load(tokens + where, mask=mask, other=0.0).to(tl.float32)
    if ADDS:
        x += tl.load(update + where, mask=mask, other=0.0).to(tl.float32)
    x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x *= tl.load(weight + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
    x += tl.load(bias + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + where, x.to(output.dtype.element_ty), mask=mask)


def constants(width: int, adds: bool) -> dict:
    padded = triton.next_power_of_2(width)
    rows = max(1, PROGRAM_VALUES // padded)
    return {"WIDTH": width, "ADDS": adds, "BLOCK_R": rows, "BLOCK_C": padded}


def launch(
    tokens: Tensor,
    update: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """Normalise `tokens + update`, both (..., C). Returns that shape in `dtype`."""
    tokens = tokens.contiguous()
    output = torch.empty_like(tokens, dtype=dtype)
    rows, sizes = tokens.numel() // len(weight), constants(len(weight), update is not None)
    with torch.cuda.device_of(tokens):
        layer_norm_kernel[(-(-rows // sizes["BLOCK_R"]),)](
            tokens,
            tokens if update is None else update.contiguous(),
            weight,
            bias,
            output,
            rows,
            eps,
            **sizes,
        )
    return output


operator = torch.library.custom_op("token_adapter::layer_norm", launch, mutates_args=())
operator.register_fake(lambda tokens, *others: tokens.new_empty(tokens.shape, dtype=others[-1]))
