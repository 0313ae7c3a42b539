"""The one place that decides which implementation of an operation runs."""

from __future__ import annotations

import ctypes
import functools
import logging
import platform
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from token_adapter.errors import InputError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)

TUNED_DEVICE, KERNEL_DEVICE = "cpu", "cuda"
OPS = ("auto", "pytorch")
REDUCTION_LABEL = "token_adapter.reduction"

_HAS_TRITON = find_spec("triton") is not None
_chosen = {"user": "auto", "config": "auto"}
_counting: list[bool] = []
_ran: set[tuple[str, str]] = set()


def is_recording() -> bool:
    """Whether a graph is being captured, for compilation, export or counting FLOPs."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_exporting() -> bool:
    """Whether the tracer is writing an ONNX file."""
    return torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()


@contextmanager
def untraced() -> Iterator[None]:
    """Compute what the traced graph is to hold as a constant."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_capturing() -> bool:
    """Whether launches go into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def set_ops(choice: str) -> None:
    """Choose for the whole process: `auto`, or `pytorch` for the plain implementations alone."""
    if choice not in OPS:
        raise InputError(f"OPS must be {' or '.join(OPS)}, got {choice!r}")
    _chosen.update(user=choice, config="auto")


def configure_ops(choice: str) -> str:
    """Follow a config, unless `set_ops` has asked for PyTorch. Returns the earlier choice."""
    before = dict(_chosen)
    set_ops(choice)
    _chosen.update(user=before["user"], config=choice)
    return before["config"]


def is_tuned_cpu(tensor: Tensor) -> bool:
    """Whether to work in cache-sized pieces, with operations that have no gradient."""
    return tensor.device.type == TUNED_DEVICE and _may_tune() and not is_recording()


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse the pieces' temporaries: fresh memory costs a fault per page.

    It keeps up to twice the largest block under 32 MB that was ever freed. This one is not touched.
    It waits for the first pass: weights that were made after it would leave holes once freed.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def return_freed_memory() -> None:
    """Have glibc give the holes in its heap back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def wants_triton(tensor: Tensor) -> bool:
    """Whether to try a kernel. It then still has to pass its check against PyTorch."""
    # Not `torch.compiler.is_exporting()`: inside torch.compile that is true as well.
    is_plain_graph = is_recording() and not torch.compiler.is_dynamo_compiling()
    usable = (
        tensor.device.type == _kernel_device() and tensor.dtype != torch.float64 and _HAS_TRITON
    )
    return usable and _may_tune() and not is_plain_graph


def _kernel_device() -> str:
    return "meta" if _counting else KERNEL_DEVICE


@contextmanager
def counting_for_gpu() -> Iterator[None]:
    """Let tensors on the meta device take the paths of a GPU."""
    if not (_HAS_TRITON or is_plain()):
        raise InputError("counting the kernels' launches needs triton, or MODEL.OPS pytorch")
    _counting.append(True)
    try:
        yield
    finally:
        _counting.pop()


def needs_operator() -> bool:
    """Whether to call a kernel as an operator, which is slower but can be traced and counted."""
    return torch.compiler.is_dynamo_compiling() or bool(_counting)


def _may_tune() -> bool:
    return not (is_plain() or torch.is_grad_enabled())


def is_plain() -> bool:
    """Whether the user or the config has asked for PyTorch's implementations alone."""
    return "pytorch" in _chosen.values()


@contextmanager
def plain_ops() -> Iterator[None]:
    """Use PyTorch's implementations alone for a while."""
    before, _chosen["user"] = _chosen["user"], "pytorch"
    try:
        yield
    finally:
        _chosen["user"] = before


def note(operation: str, implementation: str, level: int = logging.INFO) -> None:
    """Log which implementation ran, the first time that it does."""
    if not (is_recording() or _counting) and (operation, implementation) not in _ran:
        _ran.add((operation, implementation))
        logger.log(level, "%s: %s", operation, implementation)


def implementations_used() -> list[str]:
    """List what has run in this process, outside compiled graphs."""
    return [f"{operation}: {implementation}" for operation, implementation in sorted(_ran)]


def uses_onednn(weight: Tensor) -> bool:
    """Whether a linear layer goes to oneDNN, which on AMD processors is twice as fast as MKL."""
    return (
        is_tuned_cpu(weight)
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and weight.dtype != torch.float16
        and onednn_types().get(weight.dtype, False)
    )


def outruns_mkl(x: Tensor) -> bool:
    """Whether oneDNN is worth unfusing an operation for. Its lead over MKL comes from AVX-512."""
    return uses_onednn(x) and has_avx512()


@functools.cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def fuses_activation(x: Tensor) -> bool:
    """Whether cuBLAS may apply an activation as it writes a product, which saves a pass."""
    is_special = is_recording() or torch.is_autocast_enabled("cuda")
    return wants_triton(x) and x.dim() > 1 and x.numel() > 0 and not is_special


def multiplies_in_float32(weight: Tensor) -> bool:
    """Whether to widen half-precision operands, which this CPU multiplies 6 to 10 times slower."""
    if not (is_tuned_cpu(weight) and onednn_types().get(weight.dtype) is False):
        return False
    name = str(weight.dtype).removeprefix("torch.")
    note(f"{name} products", "float32, since this CPU lacks the instructions", logging.WARNING)
    return True


def fast_precisions(device: torch.device) -> list[str]:
    """Name the precisions below float32 that `device` has instructions for."""
    if device.type != "cpu":
        return ["fp16", "bf16"]
    if not onednn_types():
        return []
    return ["bf16", "int8"] if onednn_types()[torch.bfloat16] else ["int8"]


@functools.cache
def onednn_types() -> dict[torch.dtype, bool]:
    """Say which types oneDNN multiplies on this processor. Empty if it is not an x86."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return {}
    # oneDNN also says yes to any AVX-512, on which it emulates bf16.
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return {
        torch.float32: True,
        torch.bfloat16: has_bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }


def _cache_by_shape(
    entries: int, build: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    recent: OrderedDict[Hashable, _Result] = OrderedDict()
    captured: dict[Hashable, _Result] = {}  # a CUDA graph reads these for as long as it lives

    @functools.wraps(build)
    def lookup(*args: Any, **kwargs: Any) -> _Result:
        if is_recording():
            return build(*args, **kwargs)
        key = args, *kwargs.items()
        result = recent.pop(key, captured.get(key))
        if is_capturing():
            # What is built now has no values until the graph runs, so it is not for others.
            return build(*args, **kwargs) if result is None else captured.setdefault(key, result)
        if result is None:
            with torch.inference_mode(False):  # training may use the same entry later
                result = build(*args, **kwargs)
        recent[key] = result
        if len(recent) > entries:
            recent.popitem(last=False)
        return result

    return lookup


def shape_cache(build: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Cache tensors that depend on sizes alone. A captured graph builds its own."""
    return _cache_by_shape(48, build)


def large_shape_cache(build: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The same for tables of many values per token, of which only one image size's are kept."""
    return _cache_by_shape(5, build)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    kind = tensor.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def reduction_work() -> AbstractContextManager[Any]:
    """Mark shrinking and restoring for the profiler, so that benchmarks can state their cost."""
    return nullcontext() if is_recording() else torch.profiler.record_function(REDUCTION_LABEL)
