"""What shadows the `forward` of a host's modules."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.errors import UnsupportedModelError
from token_adapter.hosts.carriers import Embedded, Tap, grid_of, plain, underlying
from token_adapter.hosts.hooks import has_hooks
from token_adapter.hosts.host import Call, Host, require
from token_adapter.hosts.spans import Progress, first_tile, shrink
from token_adapter.ops.backend import is_recording, note
from token_adapter.ops.windows import Size
from token_adapter.reduction.shrunk import Selection, Site
from token_adapter.settings import Span

MOST_PREFIX_TOKENS = 16

# A graph cannot be captured through carriers. Its sizes are constants, so a note does as well.
_capturing = threading.local()


class _Cargo(NamedTuple):
    """What a block of a span hands to the next."""

    receiver: nn.Module
    progress: Progress
    ahead: tuple[Progress, ...]  # after each later block, if they have run already


@dataclass(eq=False)
class SpanForward:
    """One block of a span. It returns a `Tap`, which the next block takes without reading it."""

    host: Host
    block: nn.Module
    blocks: Sequence[nn.Module]  # the whole span in its first block, and empty in the others
    span: Span
    later: Sequence[nn.Module] = ()  # the span's blocks after this one
    earlier: Sequence[nn.Module] = ()
    fitted: Callable[[], Mapping[int, Selection]] | None = None
    hands_on_grid: bool = False  # another span follows
    observer: Callable[[Progress], None] | None = field(default=None, repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.host.unpack(self.block, *args, **kwargs)
        return self.host.pack(self._recorded(call) if is_recording() else self._eager(call))

    @property
    def is_tapped(self) -> bool:
        """Whether a captured graph may read between the span's blocks."""
        span = (*self.earlier, self.block, *self.later)
        return self.host.layout.is_tapped or any(has_hooks(block) for block in span)

    def _eager(self, call: Call) -> Tensor:
        tokens, size = call.tokens, self._size(call)
        cargo = tokens.cargo if isinstance(tokens, Tap) and not tokens.is_edited else None
        if cargo is None or cargo.receiver is not self.block:
            tokens, cargo = plain(tokens), None
        stand_in, shape = underlying(tokens), tokens.shape
        if cargo and cargo.ahead:
            progress, *ahead = cargo.ahead
            if not self.later:
                return self._with_grid(stand_in, size, self.hands_on_grid)
        else:
            progress, ahead = self._advance(cargo.progress if cargo else None, call), []
            if not self.later:
                return self._with_grid(self._finish(progress, shape), size, self.hands_on_grid)
            # A checkpoint replays each block alone. So with gradients the first does all the work.
            if torch.is_grad_enabled() or call.tokens.requires_grad:
                for block in self.later:
                    ahead.append([progress, *ahead][-1].through(self.host.view(block, call)))
                stand_in = self._finish(ahead[-1], shape)

        def read() -> Tensor:
            return self._with_grid(self.host.unflatten(progress.restore(), shape), size, True)

        return Tap.of(stand_in, read, size, _Cargo(self.later[0], progress, tuple(ahead)))

    def _recorded(self, call: Call) -> Tensor:
        """Restore after every block, since a graph drops what nothing reads."""
        shape = call.tokens.shape
        if not self.is_tapped:  # spare the tracer that work
            if not self.blocks:
                return call.tokens
            return self.host.unflatten(self._to_the_end(call).restore(), shape)
        earlier = None if self.blocks else getattr(call.tokens, "span_progress", None)
        progress = self._advance(earlier, call)
        restored = self.host.unflatten(progress.restore(), shape)
        if self.later:
            restored.span_progress = progress  # type: ignore[attr-defined]
        return restored

    def whole_span(self, *args: Any, **kwargs: Any) -> Progress:
        """Run this block and the later ones on this block's arguments, and restore nothing."""
        progress = self._to_the_end(self.host.unpack(self.block, *args, **kwargs))
        if self.observer:
            self.observer(progress)
        return progress

    def read(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Size, list[Any]]:
        """Turn the first block's arguments into tokens, their grid, and a view of each block."""
        call = self.host.unpack(self.block, *args, **kwargs)
        views = [self.host.view(block, call) for block in self.blocks]
        return plain(call.tokens), self._size(call), views

    def _advance(self, progress: Progress | None, call: Call) -> Progress:
        """Run this block. Tokens that the host changed within the span are shrunk anew."""
        view = self.host.view(self.block, call)
        if progress is None:
            may_start = len(self.blocks) > 0 or self.fitted is None
            require(may_start, self.block, f"its input changes inside a span of {self.span.method}")
            tile = view.tile or first_tile([self.host.view(block, call) for block in self.later])
            fitted = None if self.fitted is None else self.fitted()
            site = Site(self._size(call), self.span, tile, fitted)
            progress = shrink(self.host.flatten(plain(call.tokens)), site)
        return progress.through(view)

    def _to_the_end(self, call: Call) -> Progress:
        progress = self._advance(None, call)
        for block in self.later:
            progress = progress.through(self.host.view(block, call))
        return progress

    def _finish(self, progress: Progress, shape: Sequence[int]) -> Tensor:
        if self.observer:
            self.observer(progress)
        return self.host.unflatten(progress.restore(), shape)

    def _size(self, call: Call) -> Size:
        size = call.size or grid_of(call.tokens) or getattr(_capturing, "size", None) or (0, 0)
        if call.size is None:
            fits = size[0] and 0 <= call.tokens.shape[1] - size[0] * size[1] <= MOST_PREFIX_TOKENS
            require(bool(fits), self.block, "its tokens are not the grid of the patch embedding")
        return size

    def _with_grid(self, tokens: Tensor, size: Size, wanted: bool) -> Tensor:
        if self.host.is_told_grid or not wanted:
            return tokens
        return Embedded.of(tokens, size, tokens.shape[-1])


@dataclass(eq=False)
class TunedForward:
    """An unreduced block of another library, on our operations."""

    host: Host
    block: nn.Module
    hands_on_grid: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            call = self.host.unpack(self.block, *args, **kwargs)
            view = self.host.view(self.block, call)
        except UnsupportedModelError as reason:
            note(type(self.block).__name__, f"its library's own code ({reason})", logging.WARNING)
            return type(self.block).forward(self.block, *args, **kwargs)
        tokens = self.host.flatten(plain(call.tokens))
        tokens = view.on_grid(tokens, call.size or (1, int(tokens.shape[1])))
        tokens = self.host.unflatten(tokens, call.tokens.shape)
        if self.hands_on_grid and (grid := grid_of(call.tokens)):
            tokens = Embedded.of(tokens, grid, tokens.shape[-1])
        return self.host.pack(tokens)


@dataclass(eq=False)
class EmbeddingForward:
    """A patch embedding that sends the size of its grid along with its tokens."""

    convolution: nn.Conv2d

    def __call__(self, images: Tensor) -> Tensor:
        grid = type(self.convolution).forward(self.convolution, images)
        size = int(grid.shape[2]), int(grid.shape[3])
        if is_recording():
            _capturing.size = size
            return grid
        return Embedded.of(grid, size, grid.shape[1])


FORWARDS = SpanForward, TunedForward, EmbeddingForward
