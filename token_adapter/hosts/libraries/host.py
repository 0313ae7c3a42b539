"""What a host says about its library's blocks, and the checks that all hosts share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.errors import UnsupportedModelError
from token_adapter.hosts.block import BlockView, FeedForward
from token_adapter.ops.linear import Dense
from token_adapter.ops.windows import Size


class Call(NamedTuple):
    """The arguments of one call of a block."""

    tokens: Tensor  # in the library's own shape, channels last
    size: Size | None  # of the grid; None where only the patch embedding knows it
    always_shifts: bool = True


class Host(ABC):
    is_swin: ClassVar[bool]
    library: ClassVar[str] = ""  # the top-level package
    classes: ClassVar[tuple[str, ...]] = ()  # exact names, since a subclass may compute otherwise

    def recognises(self, module: nn.Module) -> bool:
        return is_class(module, self.library, *self.classes)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        """Read the arguments of the block's `forward`. By default that is a grid (B, H, W, C)."""
        (grid,) = args
        return Call(grid, (int(grid.shape[1]), int(grid.shape[2])))

    @abstractmethod
    def view(self, block: Any, call: Call) -> BlockView:
        """Name the block's parts. Raises if it has any that we would not run."""

    def pack(self, tokens: Tensor) -> Any:
        """Return `tokens` as the block's `forward` would."""
        return tokens


def is_class(module: object, library: str, *names: str) -> bool:
    kind = type(module)
    return kind.__module__.partition(".")[0] == library and kind.__name__ in names


def require(condition: bool, block: nn.Module, reason: str) -> None:
    if not condition:
        raise UnsupportedModelError(f"{type(block).__name__} cannot be reduced: {reason}")


def plain(layer: nn.Module) -> nn.Linear:
    """Our block reads weights directly, which would skip a wrapper such as LoRA."""
    require(type(layer) is nn.Linear, layer, "the attention needs plain nn.Linear layers")
    assert isinstance(layer, nn.Linear)
    return layer


def joined(*layers: nn.Module) -> Dense:
    """Join separate q, k and v projections into one."""
    parts = [plain(layer) for layer in layers]
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    return Dense(torch.cat([part.weight for part in parts]), bias)


def feed_forward(mlp: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return our fused form of the usual MLP. Any other MLP is run as it is."""
    parts = [part for part in mlp.children() if not isinstance(part, nn.Dropout | nn.Identity)]
    layers = [part for part in parts if type(part) is nn.Linear]
    exact_gelu = any(
        (type(part) is nn.GELU and part.approximate == "none")
        or is_class(part, "transformers", "GELUActivation")
        for part in parts
    )
    return FeedForward(*layers) if exact_gelu and len(parts) == 3 and len(layers) == 2 else mlp


def drop_rate(block: nn.Module, drop_path: nn.Module, *dropouts: float) -> float:
    """Return the rate of stochastic depth, the only random part that our blocks have."""
    if not block.training:
        return 0.0
    rates = [*dropouts, *(part.p for part in block.modules() if isinstance(part, nn.Dropout))]
    require(not any(rates), block, "it has dropout; call .eval() or set the dropout to 0")
    return getattr(drop_path, "drop_prob", getattr(drop_path, "p", 0.0))
