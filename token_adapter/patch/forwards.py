"""What shadows the `forward` of a host's modules."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.blocks.hooks import has_hooks
from token_adapter.blocks.span import SpanState, first_tile
from token_adapter.blocks.view import View
from token_adapter.calibration.folding import Folded
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.backbones import BlockHost, Call
from token_adapter.hosts.host import require
from token_adapter.ops.backend import is_recording, note
from token_adapter.ops.windows import Size
from token_adapter.patch.taps import Embedded, Tap, carry_gradient, grid_of, plain
from token_adapter.reduction.shrunk import Site, TokenMap
from token_adapter.reduction.span import Span

MOST_PREFIX_TOKENS = 16

# A graph cannot be captured through tensor subclasses. Its sizes are constants, so this will do.
_capturing = threading.local()


class _Handover(NamedTuple):
    """What a block of a span hands to the next."""

    receiver: nn.Module
    state: SpanState
    later_states: tuple[SpanState, ...]  # after each later block, if they have run already
    result: Tensor | None  # and then the span's output


@dataclass(eq=False)
class Shadow:
    """Stands in for the `forward` of `module`, with a `function` of it and its arguments."""

    module: nn.Module
    function: Callable[..., Any]
    is_exact: bool = True  # so the library's own code runs where the function refuses

    def __post_init__(self) -> None:
        is_free = isinstance(vars(self.module).get("forward"), Shadow | None)
        require(is_free, self.module, "something else has already replaced its forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(self.module, *args, **kwargs)
        except UnsupportedModelError as reason:
            if not self.is_exact:
                raise
            note_library_code(type(self.module).__name__, reason)
        return type(self.module).forward(self.module, *args, **kwargs)

    def install(self) -> None:
        # A replica, as DataParallel makes them, would copy this shadow with the attributes.
        vars(self.module).update(forward=self, _replicate_for_data_parallel=self._replicate)

    def uninstall(self) -> None:
        del self.module.forward, self.module._replicate_for_data_parallel

    def _replicate(self) -> nn.Module:
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        function = self.function
        if isinstance(function, SpanForward):
            function = function.on_replica(replica)
        Shadow(replica, function, self.is_exact).install()
        return replica


def note_library_code(name: str, reason: object) -> None:
    note(name, f"its library's own code ({reason})", logging.WARNING)


def function_of(module: nn.Module) -> Callable[..., Any] | None:
    """Return the function that shadows the module's `forward`, if one of ours does."""
    return module.forward.function if isinstance(module.forward, Shadow) else None


@dataclass(eq=False)
class BoundSpan:
    """A span, with the blocks that it covers."""

    span: Span
    blocks: list[nn.Module]
    fitted: Folded | None = None  # what its method knows from a calibration
    hands_on_grid: bool = False  # another span follows
    blank: Callable[[Tensor, Tensor], Tensor] | None = None  # predicted tokens, for a detector
    observer: Callable[[SpanState], None] | None = field(default=None, repr=False)
    replicas: list[BoundSpan] = field(default_factory=list, repr=False)  # that still lack blocks

    def inject(self, tokens: Tensor, size: Size, views: Iterable[View]) -> SpanState:
        """Shrink `tokens` (B, P + N, C), whose grid has `size`, for the blocks of `views`."""
        fitted = None if self.fitted is None else self.fitted(self.blocks)
        return SpanState.inject(tokens, Site(size, self.span, first_tile(views), fitted))

    def eject(self, state: SpanState) -> Tensor:
        """Restore all the tokens, (B, P + N, C)."""
        if self.observer:
            self.observer(state)
        if self.blank and (predicted := state.shrunk.predicted()) is not None:
            return self.blank(state.eject(), predicted)
        return state.eject()

    def has_hooks(self) -> bool:
        return any(has_hooks(block) for block in self.blocks)


@dataclass(eq=False)
class SpanForward:
    """One block of a span, in a loop that is not ours.

    It returns a `Tap`, which the next block takes without reading it.
    """

    host: BlockHost
    bound: BoundSpan
    step: int  # its index in the span

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = self.host.unpack(block, *args, **kwargs)
        return self.host.pack(self._recorded(call) if is_recording() else self._eager(call))

    def on_replica(self, replica: nn.Module) -> SpanForward:
        """Blocks are replicated in order, each for one device after the other."""
        waiting = self.bound.replicas
        if not self.step:
            waiting.append(replace(self.bound, blocks=[], replicas=[]))
        bound = next(span for span in waiting if len(span.blocks) == self.step)
        bound.blocks.append(replica)
        if not self.later:
            waiting.remove(bound)
        return replace(self, bound=bound)

    @property
    def module(self) -> nn.Module:
        return self.bound.blocks[self.step]

    @property
    def later(self) -> list[nn.Module]:
        return self.bound.blocks[self.step + 1 :]

    def _eager(self, call: Call) -> Tensor:
        tokens, size, shape = call.tokens, self._size(call), call.tokens.shape
        handover = tokens.handover if isinstance(tokens, Tap) and not tokens.is_edited else None
        if handover is not None and handover.receiver is not self.module:
            handover = None
        if handover is not None and handover.result is not None:
            states, result = [*handover.later_states], carry_gradient(tokens, handover.result)
        else:
            states, result = [self._advance(handover and handover.state, call)], None
            # A checkpoint replays each block alone. So with gradients the first does all the work.
            if torch.is_grad_enabled() or tokens.requires_grad or not self.later:
                for block in self.later:
                    states.append(states[-1].through(self.host.view(block, call)))
                result = self.host.unflatten(self.bound.eject(states[-1]), shape)
        if not self.later:
            assert result is not None
            is_wanted = self.bound.hands_on_grid and not self.host.is_told_grid
            return Embedded.of(result, size, shape[-1]) if is_wanted else result

        def restore() -> Tensor:
            return self.host.unflatten(states[0].eject(), shape)

        handover = _Handover(self.later[0], states[0], tuple(states[1:]), result)
        return Tap.of(tokens, restore, None if self.host.is_told_grid else size, handover, result)

    def _recorded(self, call: Call) -> Tensor:
        """Restore after every block, since a graph drops what nothing reads."""
        shape = call.tokens.shape
        if self.host.is_staged and not self.bound.has_hooks():  # no model reads between its blocks
            if self.step:
                return call.tokens
            state = self._advance(None, call)
            for block in self.later:
                state = state.through(self.host.view(block, call))
            return self.host.unflatten(state.eject(), shape)
        earlier = getattr(call.tokens, "span_state", None) if self.step else None
        state = self._advance(earlier, call)
        restored = self.host.unflatten(
            state.eject() if self.later else self.bound.eject(state), shape
        )
        if self.later:
            restored.span_state = state  # type: ignore[attr-defined]
        return restored

    def _advance(self, state: SpanState | None, call: Call) -> SpanState:
        """Run this block. Tokens that the host changed within the span are shrunk anew."""
        if state is None:
            reason = f"its input changes inside a span of {self.bound.span.method}"
            require(not self.step or self.bound.fitted is None, self.module, reason)
            views = (self.host.view(block, call) for block in (self.module, *self.later))
            tokens = self.host.flatten(plain(call.tokens))
            state = self.bound.inject(tokens, self._size(call), views)
        return state.through(self.host.view(self.module, call))

    def _size(self, call: Call) -> Size:
        size = call.size or grid_of(call.tokens) or getattr(_capturing, "size", None) or (0, 0)
        if call.size is None:
            fits = size[0] and 0 <= call.tokens.shape[1] - size[0] * size[1] <= MOST_PREFIX_TOKENS
            require(bool(fits), self.module, "its tokens are not the grid of the patch embedding")
        return size


def run_unreduced(
    host: BlockHost, hands_on_grid: bool, block: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Run another library's block on our operations."""
    call = host.unpack(block, *args, **kwargs)
    view, tokens = host.view(block, call), host.flatten(plain(call.tokens))
    tokens = view.on_grid(tokens, call.size or (1, int(tokens.shape[1])))
    tokens = host.unflatten(tokens, call.tokens.shape)
    if hands_on_grid and (grid := grid_of(call.tokens)):
        tokens = Embedded.of(tokens, grid, tokens.shape[-1])
    return host.pack(tokens)


def embed_with_grid(embedding: nn.Module, images: Tensor) -> Tensor:
    """Run a patch embedding, and send the size of its grid along with its tokens."""
    grid = type(embedding).forward(embedding, images)
    size = int(grid.shape[2]), int(grid.shape[3])
    if is_recording():
        _capturing.size = size
        return grid
    return Embedded.of(grid, size, grid.shape[1])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in eval mode and without gradients, and then give each module its mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def spans_in(modules: Iterable[nn.Module]) -> list[BoundSpan]:
    """List the spans that start at any of `modules`, in their order."""
    functions = [function_of(module) for module in modules]
    return [first.bound for first in functions if isinstance(first, SpanForward) and not first.step]


def token_map(model: nn.Module, run: Callable[[], object]) -> TokenMap:
    """Call `run`, and return the first image's groups at the end of the earliest span."""
    spans, seen = spans_in(model.modules()), list[SpanState]()
    if not spans:
        raise InputError("the model has no span to show")
    spans[0].observer = seen.append
    try:
        with torch.no_grad():
            run()
    finally:
        spans[0].observer = None
    if not seen:
        raise InputError("the span did not run, or ran in a compiled graph")
    return seen[0].shrunk.token_map()
