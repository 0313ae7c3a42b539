"""Norms over channels-last tokens, in as few passes over a GPU's memory as they allow."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops import backend, self_check

WIDEST = 8192  # a token must fit one program's registers


def layer_norm(
    tokens: Tensor,
    norm: Callable[[Tensor], Tensor],
    update: Tensor | None = None,
    read_as: torch.dtype | None = None,
) -> Tensor:
    """Return `norm(tokens + update)`. It may come as `read_as`, if the caller casts it to that."""
    if _may_fuse(tokens, norm, update):
        assert isinstance(norm, nn.LayerNorm)
        dtype = read_as if read_as in self_check.TOLERANCES else tokens.dtype
        update_dtype = None if update is None else update.dtype
        form = dtype, tokens.device, tokens.shape[-1], update_dtype, tokens.dtype
        if self_check.uses_kernel("layer norm", probe_kernel, tokens, *form):
            from token_adapter.ops.kernels import layer_norm as kernel

            launch = kernel.operator if backend.needs_operator() else kernel.launch
            return launch(tokens, update, norm.weight, norm.bias, norm.eps, dtype)
    if tokens.dtype != torch.float32 and _has_float32_weights(norm):  # CUDA's would refuse them
        return norm(tokens.float() if update is None else tokens.float() + update).to(tokens.dtype)
    return norm(tokens if update is None else tokens + update)


def _has_float32_weights(norm: object) -> bool:
    return (
        isinstance(norm, nn.LayerNorm)
        and norm.weight is not None
        and norm.weight.dtype == torch.float32
    )


def _may_fuse(tokens: Tensor, norm: object, update: Tensor | None) -> bool:
    # A compiler fuses these steps by itself, and with their neighbours too.
    if not backend.wants_triton(tokens) or backend.is_recording() or type(norm) is not nn.LayerNorm:
        return False
    is_changed = norm._forward_hooks or norm._forward_pre_hooks or "forward" in vars(norm)
    return (
        not is_changed
        and norm.bias is not None
        and norm.normalized_shape == tokens.shape[-1:]
        and tokens.dtype in self_check.TOLERANCES
        and _has_float32_weights(norm)
        and tokens.shape[-1] <= WIDEST
        and (update is None or (update.shape == tokens.shape and update.dtype != torch.float64))
    )


def probe_kernel(
    dtype: torch.dtype,
    device: torch.device,
    width: int,
    update_dtype: torch.dtype | None,
    stream_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Run the kernel and PyTorch on a few tokens whose mean is far from zero."""
    from token_adapter.ops.kernels import layer_norm as kernel

    random = self_check.random_source(device)
    tokens, weight, bias = 3 + random(2, 5, width), random(width), random(width)
    update = None if update_dtype is None else random(2, 5, width).to(update_dtype)
    tokens = tokens.to(stream_dtype)
    total = tokens.float() if update is None else tokens.float() + update
    return (
        kernel.launch(tokens, update, weight, bias, 1e-5, dtype),
        F.layer_norm(total, (width,), weight, bias, 1e-5),
    )


def group_norm(grid: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Map (B, H, W, C) to the same shape: in float32 or, on a GPU, in its own precision."""
    if not backend.wants_triton(grid):
        # The module itself refuses a level of one value per group, which a tiny image can have.
        maps = grid.float().permute(0, 3, 1, 2)
        maps = torch.group_norm(maps, norm.num_groups, norm.weight, norm.bias, norm.eps)
        return maps.permute(0, 2, 3, 1)
    # On CUDA, PyTorch's own transposes the grid and then gives each group just one block.
    groups = grid.unflatten(3, (norm.num_groups, -1))
    variance, mean = _group_moments(groups)
    scale = norm.weight.view(norm.num_groups, -1) * (variance + norm.eps).rsqrt()
    shift = torch.addcmul(norm.bias.view(norm.num_groups, -1), mean, scale, value=-1)
    return torch.addcmul(shift, groups, scale, out=groups.new_empty(groups.shape)).flatten(3)


def _group_moments(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's variance and mean in float32, from (B, H, W, G, D), by channel first."""
    if groups.dtype == torch.float32:
        variance, mean = torch.var_mean(groups, dim=(1, 2), correction=0, keepdim=True)
        between, mean = torch.var_mean(mean, dim=4, correction=0, keepdim=True)
        return variance.mean(dim=4, keepdim=True) + between, mean
    # `var_mean` would round both to half precision, in which a variance overflows.
    mean = groups.mean(dim=(1, 2), keepdim=True, dtype=torch.float32).mean(dim=4, keepdim=True)
    lengths = torch.linalg.vector_norm(groups, dim=(1, 2), keepdim=True, dtype=torch.float32)
    mean_square = lengths.square().mean(dim=4, keepdim=True) / (groups.shape[1] * groups.shape[2])
    return torch.addcmul(mean_square, mean, mean, value=-1).clamp(min=0), mean
