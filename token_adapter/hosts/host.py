"""What a host says about its library's blocks, and the checks that all hosts share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from token_adapter.blocks.hooks import honour_hooks
from token_adapter.blocks.mlp import feed_forward, is_class, is_library_class
from token_adapter.blocks.view import FeedForward, View
from token_adapter.errors import UnsupportedModelError
from token_adapter.hosts.unused_parts import unused_parts
from token_adapter.hosts.versions import too_old
from token_adapter.ops.linear import Joined, refuse_wrapper
from token_adapter.ops.windows import Size

AnyView = TypeVar("AnyView")


class Layout(NamedTuple):
    """A kind of backbone. How its blocks run on fewer tokens is the business of their view."""

    most_stages: int  # with one, a span's stage is ignored
    is_tapped: bool  # whether models usually read features between the blocks of a stage

    def stack_index(self, stage: int) -> int:
        """Return the index of the stack that a span of `stage` lies in."""
        return stage - 1 if self.most_stages > 1 else 0

    def describe(self, stage: int) -> str:
        return f"stage {stage}" if self.most_stages > 1 else "the ViT"


STAGED = Layout(most_stages=4, is_tapped=False)
PLAIN = Layout(most_stages=1, is_tapped=True)  # a ViT, with or without windows


class Call(NamedTuple):
    """The arguments of one call of a block."""

    tokens: Tensor  # in the library's own shape, channels last
    size: Size | None  # of the grid; None where only the patch embedding knows it
    always_shifts: bool = True
    rotary: Tensor | None = None  # as `VitView` has it


class Host(ABC):
    layout: ClassVar[Layout]
    is_told_grid: ClassVar[bool] = True  # else only its patch embedding knows the size
    library: ClassVar[str] = ""  # the top-level package
    classes: ClassVar[tuple[str, ...]] = ()  # exact names, since a subclass may compute otherwise
    ignored: ClassVar[tuple[str, ...]] = ()  # names of parts that the view rightly leaves out

    def recognises(self, module: nn.Module) -> bool:
        return is_class(module, self.library, *self.classes)

    def unpack(self, block: Any, *args: Any, **kwargs: Any) -> Call:
        """Read the arguments of the block's `forward`. By default that is a grid (B, H, W, C)."""
        (grid,) = args
        return Call(grid, (int(grid.shape[1]), int(grid.shape[2])))

    @abstractmethod
    def view(self, block: Any, call: Call) -> View:
        """Name the block's parts. Raises if it has any that we would not run."""

    def stages(self, blocks: list[nn.Module]) -> list[list[nn.Module]]:
        """Divide one list of blocks into stages. A block that is in none lies between two."""
        return [blocks]

    def between_stages(self, block: Any, call: Call) -> Tensor:
        """Run a block that `stages` leaves out, on our operations."""
        raise NotImplementedError

    def flatten(self, tokens: Tensor) -> Tensor:
        """Map the library's shape to (B, T, C)."""
        return tokens.flatten(1, -2)

    def unflatten(self, tokens: Tensor, shape: Sequence[int]) -> Tensor:
        return tokens.reshape(shape)

    def pack(self, tokens: Tensor) -> Any:
        """Return `tokens` as the block's `forward` would."""
        return tokens


class UnknownBlockError(UnsupportedModelError):
    """A block that is built in a way that we do not know, unlike one with a hook or a wrapper."""


def require(condition: bool, block: nn.Module, reason: str) -> None:
    if not condition:
        raise UnsupportedModelError(f"{type(block).__name__} cannot be reduced: {reason}")


def plain_linear(layer: nn.Module) -> nn.Linear:
    """Our block reads weights directly, which would skip a wrapper such as LoRA."""
    if type(layer) is not nn.Linear:
        refuse_wrapper(layer)
    return layer


def joined(*layers: nn.Module) -> Joined:
    """Take separate q, k and v projections as one."""
    return Joined(tuple(plain_linear(layer) for layer in layers))


def usual(attention: Any, library: str, *names: str) -> Any:
    """A subclass may attend in another way."""
    require(is_class(attention, library, *names), attention, "its attention is not the usual")
    return attention


def called_parts(block: nn.Module, norm1: Any, norm2: Any, mlp: Any) -> dict[str, Any]:
    """Name the parts of a view that work on each token alone, and see to the block's hooks."""
    whole = honour_hooks(block, norm1, norm2, mlp)
    fused = feed_forward(mlp, type(block).__module__)
    whole = whole or not (isinstance(fused, FeedForward) or is_library_class(mlp))
    return {"norm1": norm1, "norm2": norm2, "mlp": fused, "whole": whole}


def drop_rate(block: nn.Module, drop_path: nn.Module, *dropouts: float) -> float:
    """Return the rate of stochastic depth, the only random part that our blocks have."""
    if not block.training:
        return 0.0
    rates = [*dropouts, *(part.p for part in block.modules() if isinstance(part, nn.Dropout))]
    require(not any(rates), block, "it has dropout; call .eval() or set the dropout to 0")
    return getattr(drop_path, "drop_prob", getattr(drop_path, "p", 0.0))


def idle_view(host: Host, block: nn.Module) -> View:
    """View a block outside a pass, and refuse it unless the view accounts for all its parts.

    Dropout matters only when it runs, so it is not refused.
    """
    training, block.training = block.training, False
    try:
        return checked_view(
            block,
            host.library,
            lambda: host.view(block, Call(torch.empty(0), (1, 1))),
            host.ignored,
        )
    finally:
        block.training = training


def checked_view(
    module: nn.Module, library: str, make_view: Callable[[], AnyView], ignored: Sequence[str] = ()
) -> AnyView:
    """Refuse a module whose library is too old, or which has other parts than its view names."""
    refusal = f"{type(module).__name__} cannot be reduced"
    if upgrade := too_old(library):
        raise UnknownBlockError(f"{refusal}: {upgrade}")
    try:
        view = make_view()
    except AttributeError as error:
        raise UnknownBlockError(
            f"{refusal}: this version of its library is laid out differently ({error})"
        ) from error
    if skipped := unused_parts(module, view, ignored):
        raise UnknownBlockError(f"{refusal}: our form of it would skip its {', '.join(skipped)}")
    return view
