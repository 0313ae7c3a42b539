"""Compiling a backbone with torch.compile."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

MOST_GRAPHS = 512  # one per input size and setting; torch's own limit of 8 is too few for COCO


class _CompiledForward:
    """Shadows `forward`, so that hooks such as the timers stay outside the graph."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.compiled = torch.compile(type(module).forward, fullgraph=True, dynamic=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        limits = {"cache_size_limit": MOST_GRAPHS, "accumulated_cache_size_limit": MOST_GRAPHS}
        with torch._dynamo.config.patch(limits):
            return self.compiled(self.module, *args, **kwargs)


def compile_backbone(backbone: nn.Module) -> None:
    """Run `backbone` as one compiled graph, built at the first pass of each input size."""
    backbone.forward = _CompiledForward(backbone)
