"""Peak memory, and the share of time spent shrinking and restoring, from one profiled pass."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from token_adapter.measure.timer import clock
from token_adapter.ops.backend import REDUCTION_LABEL

_PASS_LABEL = "token_adapter.pass"


class Profile(NamedTuple):
    peak_bytes: int  # of tensors: the weights and the most that the pass held at once
    reduction_share: float


def profile_pass(network: nn.Module, run: Callable[[], object]) -> Profile:
    device = next(network.parameters()).device
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        held_before = torch.cuda.memory_allocated(device)

    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    profiler = profile(activities=activities, profile_memory=not on_gpu, acc_events=True)
    with torch.no_grad(), profiler, record_function(_PASS_LABEL):
        run()
        clock()  # the profiler sees only kernels that have finished

    if on_gpu:
        working = torch.cuda.max_memory_allocated(device) - held_before
        # A label is listed again on the device's timeline, there with the gaps between kernels.
        on_host = [event for event in profiler.events() if event.device_type == DeviceType.CPU]
        times = [(event.name, event.device_time_total) for event in on_host]
    else:
        assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
        events: list[Any] = profiler.profiler.kineto_results.events()
        events.sort(key=lambda event: event.start_ns())
        working = max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
        times = [(event.name(), event.duration_ns()) for event in events]
    reduction, whole = (
        sum(time for name, time in times if name == label)
        for label in (REDUCTION_LABEL, _PASS_LABEL)
    )
    weights = sum(tensor.nbytes for tensor in chain(network.parameters(), network.buffers()))
    return Profile(weights + working, reduction / whole)
