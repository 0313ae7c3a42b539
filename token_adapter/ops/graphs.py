"""Running a model's parts as graphs: compiled by torch.compile, replayed by CUDA, or both.

Either kind is built once for each input size. That time is booked apart, and the clock of
`measure/timer.py` leaves it out.
"""

from __future__ import annotations

import gc
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from token_adapter.errors import InputError
from token_adapter.ops import backend
from token_adapter.ops.versions import weights_version

REPLAY_DEVICE = "cuda"
MOST_GRAPHS = 512  # one per input size and setting; torch's own limit of 8 is too few for COCO
# Of the inputs and outputs that one module's CUDA graphs keep. The latest stays in any case.
MOST_KEPT_BYTES = 2**31
MOST_REPLAYED_BATCH = 2  # a larger one keeps the device busy for longer than its launches take

_building = {"seconds": 0.0}
_suspended = ContextVar("suspended", default=False)
_replayers: WeakSet[_ReplayedForward] = WeakSet()
_replaying = threading.RLock()  # a CUDA graph has one set of inputs and outputs


def building_seconds() -> float:
    """Return the time that this process has spent on compiling and capturing."""
    return _building["seconds"]


@contextmanager
def without_graphs() -> Iterator[None]:
    """Run every part as plain Python in this thread, so that what it does can be watched."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def wait_for_devices() -> None:
    """Wait for each GPU that this process uses. Waiting for another would open a context on it."""
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(device):
            torch.cuda.synchronize(device)


def _book_since(start: float, booked_before: float) -> None:
    wait_for_devices()
    _building["seconds"] = booked_before + time.perf_counter() - start


class _CompiledForward:
    """Shadows `forward`, so that hooks such as the timers stay outside the graph."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.compiled = torch.compile(type(module).forward, fullgraph=True, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if backend.is_recording() or _suspended.get():
            return type(self.module).forward(self.module, *args, **kwargs)
        limits = {"cache_size_limit": MOST_GRAPHS, "accumulated_cache_size_limit": MOST_GRAPHS}
        counts = torch._dynamo.utils.counters["stats"]
        graphs, start, booked = counts["unique_graphs"], time.perf_counter(), building_seconds()
        with torch._dynamo.config.patch(limits):
            result = self.compiled(self.module, *args, **kwargs)
            if counts["unique_graphs"] == graphs or self.module.training:
                return result
            _book_since(start, booked)
            return self.compiled(self.module, *args, **kwargs)  # the pass that a timer sees


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    stream: Hashable  # that replays it

    @property
    def kept_bytes(self) -> int:
        leaves = tree_leaves((self.inputs, self.outputs))
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


class _ReplayedForward:
    """Shadows `forward` with CUDA graphs, which cost the host one launch, for small batches.

    A size is captured at its second pass: a rare one then costs nothing, and the first has compiled
    and checked the kernels. The graph that was used longest ago makes room.
    """

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.forward = module, forward
        self._graphs: dict[Hashable, _Graph] = {}  # the latest used comes last
        self._seen: set[Hashable] = set()
        self._members: list[nn.Module] = []
        self._state: list[Any] = []
        _replayers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReplayedForward, (self.module, self.forward)  # a copy captures its own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if {tensor.device.type for tensor in tensors} != {REPLAY_DEVICE} or not _may_replay():
            return self.forward(*args, **kwargs)
        if len(tensors[0]) > MOST_REPLAYED_BATCH:
            return self.forward(*args, **kwargs)
        stream = torch.cuda.current_stream(tensors[0].device)
        key = str(layout), *map(_describe, leaves), *_modes(), stream
        with _replaying, torch.cuda.device_of(tensors[0]):
            self._forget_if_changed()
            if key not in self._graphs:
                if obstacle := self._obstacle():
                    backend.note("CUDA graphs", f"not used {obstacle}", logging.WARNING)
                if obstacle or key not in self._seen:
                    result = self.forward(*args, **kwargs)
                    self._seen.add(key)
                    return result
                self._graphs[key] = self._capture(
                    leaves, partial(tree_unflatten, treespec=layout), stream
                )
                self._make_room()
            backend.note("CUDA graphs", "replayed")
            graph, inputs, outputs, _ = self._graphs[key] = self._graphs.pop(key)
            for static, given in zip(inputs, tensors, strict=True):
                static.copy_(given)
            graph.replay()
            return tree_map_only(Tensor, Tensor.clone, outputs)

    def _make_room(self) -> None:
        for key in list(self._graphs)[:-1]:
            if sum(graph.kept_bytes for graph in self._graphs.values()) > MOST_KEPT_BYTES:
                del self._graphs[key]
                self._seen.remove(key)

    def _forget_if_changed(self) -> None:
        if not self._members or self._state != _state_of(self._members):
            self._graphs.clear()
            self._seen.clear()
            self._members = list(self.module.modules())
            self._state = _state_of(self._members)

    def _obstacle(self) -> str:
        if any(_is_watched(vars(member)) for member in self._members[1:]):
            return "while inner modules have hooks"
        if any(member.training for member in self._members):
            return "in training mode"
        return ""

    def _capture(
        self, leaves: list[Any], arrange: Callable[[list[Any]], Any], stream: Hashable
    ) -> _Graph:
        wait_for_devices()  # or an earlier batch's time would be booked as building
        start, booked = time.perf_counter(), building_seconds()
        leaves = tree_map_only(Tensor, Tensor.clone, leaves)
        args, kwargs = arrange(leaves)
        # A stream's graphs share their working memory, whatever their module: one runs at a time,
        # and its outputs are copied at once.
        live = (graph for replayer in _replayers for graph in replayer._graphs.values())
        pool = next((other.graph.pool() for other in live if other.stream == stream), None)
        graph = torch.cuda.CUDAGraph()
        # A loading thread may go on using the GPU.
        with _no_collection(), torch.cuda.graph(graph, pool, _capturer(stream), "thread_local"):
            outputs = self.forward(*args, **kwargs)
        graph.replay()  # the first replay uploads it
        _book_since(start, booked)
        return _Graph(graph, [leaf for leaf in leaves if isinstance(leaf, Tensor)], outputs, stream)


@cache
def _capturer(replaying_stream: Hashable) -> torch.cuda.Stream:
    """Return the one stream to capture on: the allocator reuses a block only within its stream."""
    return torch.cuda.Stream()


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector could free another graph, which is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def drop_graphs() -> None:
    """Free the memory of all CUDA graphs. Those that are needed are captured again."""
    with _replaying:
        for replayer in _replayers:
            replayer._graphs.clear()
            replayer._seen.clear()


def _may_replay() -> bool:
    # Autocast frees the weights that it has cast, which a graph would go on reading.
    is_special = torch.is_grad_enabled() or torch.is_autocast_enabled("cuda")
    return not (is_special or backend.is_recording() or backend.is_capturing() or _suspended.get())


def _describe(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf


def _modes() -> tuple[Hashable, ...]:
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)  # from torch 2.9
    return backend.is_plain(), torch.is_inference_mode_enabled(), precision


def _state_of(modules: list[nn.Module]) -> list[Any]:
    """List what a graph has fixed: the setting, the modules, and where each weight lies."""
    state: list[Any] = []
    for index, attributes in enumerate(map(vars, modules)):
        is_watched = index > 0 and _is_watched(attributes)
        state += attributes.get("forward"), attributes["training"], is_watched
        state.append(attributes.get("last_layer"))
        state += attributes["_modules"].values()
        tensors = *attributes["_parameters"].values(), *attributes["_buffers"].values()
        # A graph reads the values where they lie, so only a move outdates it.
        state += weights_version((tensor for tensor in tensors if tensor is not None), False)
    return state


def _is_watched(attributes: dict[str, Any]) -> bool:
    function = getattr(attributes.get("forward"), "function", None)
    observer = getattr(getattr(function, "bound", None), "observer", None)
    return bool(attributes["_forward_hooks"] or attributes["_forward_pre_hooks"] or observer)


def compile_backbone(backbone: nn.Module) -> None:
    """Run `backbone` as one compiled graph, built at the first pass of each input size."""
    _shadow(backbone, _CompiledForward(backbone))


def replay(module: nn.Module) -> None:
    """Run `module` as CUDA graphs, whenever it runs on a GPU without gradients."""
    plain = partial(type(module).forward, module)
    _shadow(module, _ReplayedForward(module, vars(module).get("forward", plain)))


def _shadow(module: nn.Module, forward: Callable[..., Any]) -> None:
    vars(module).update(forward=forward, _replicate_for_data_parallel=_refuse_replica)


def _refuse_replica() -> NoReturn:
    raise InputError("a graph is for one device: use --num-gpus or torchrun, not DataParallel")


def use_graphs(model: Any, compiled: bool, replayed: bool) -> None:
    """Do so for the `backbone` of `model`, and for a `sem_seg_head` that `is_one_graph`."""
    if not (compiled or replayed):
        return
    device = next(model.parameters()).device
    if replayed and device.type != REPLAY_DEVICE:
        backend.note("CUDA graphs", f"not used on {device}, which is no GPU", logging.WARNING)
        replayed = False
    parts = [model.backbone]
    # On a CPU, a compiled head would lose the tuned sampling, which is several times faster.
    if getattr(model.sem_seg_head, "is_one_graph", False) and device.type != backend.TUNED_DEVICE:
        parts.append(model.sem_seg_head)
    for part in parts:
        if compiled:
            compile_backbone(part)
        if replayed:
            replay(part)
