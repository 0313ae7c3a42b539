"""FLOPs by fvcore's rules, in which a multiply-add is one, counted without computing anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from token_adapter.ops.graphs import without_graphs
from token_adapter.patch.copies import meta_copy

# For each value of the result. Torch has formulas only for products and convolutions.
_PER_VALUE = {"native_layer_norm": 5, "native_group_norm": 5, "native_batch_norm": 2}
_PER_VALUE |= {"upsample_bilinear2d": 4, "grid_sampler_2d": 4}


def count_gflops(network: nn.Module, images: Tensor) -> float:
    """Count one pass over `images`, on the meta device, in the plain form of every operation."""
    network, images = meta_copy(network), images.to("meta")
    with torch.no_grad(), without_graphs():
        network(images)  # what is made once, from the weights or the size, does not count
        with _Counter() as counter:
            network(images)
    return counter.flops / 1e9


class _Counter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, operation = func(*args, **kwargs or {}), func.overloadpacket
        if operation in flop_registry:
            self.flops += flop_registry[operation](*args, **kwargs or {}, out_val=result) // 2
        elif operation.__name__ in _PER_VALUE:
            self.flops += _PER_VALUE[operation.__name__] * tree_leaves(result)[0].numel()
        elif operation is torch.ops.aten.mv:
            self.flops += args[0].numel()
        return result
