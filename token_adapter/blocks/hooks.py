"""Hooks inside a block. We read its weights directly, which would skip them."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from token_adapter.errors import UnsupportedModelError

_MAKE_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm
_CAPTURING = "transformers.utils.output_capturing"


def has_hooks(module: nn.Module) -> bool:
    return len(_hooks(module)) > 0


def is_hooked(*parts: nn.Module) -> bool:
    """Whether calling `parts` does more than their classes say."""
    for part in parts:
        for module in part.modules():
            if _hooks(module) or "forward" in vars(module):
                return True
    return False


def renew_weights(module: nn.Module) -> None:
    """Run the hooks that make weights, such as pruning's, on `module` and all inside it."""
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, _MAKE_WEIGHTS):
                hook(part, ())


def honour_hooks(block: nn.Module, *called: nn.Module) -> bool:
    """Refuse the hooks that cannot run, and say whether any wait on the parts that are `called`."""
    for name, child in block.named_children():
        if any(child is part for part in called):
            continue
        for path, module in child.named_modules(prefix=name):
            if module._forward_pre_hooks:
                renew_weights(module)
            others = [hook for hook in _hooks(module) if not isinstance(hook, _MAKE_WEIGHTS)]
            if others or "forward" in vars(module):
                raise UnsupportedModelError(
                    f"{type(block).__name__} cannot be reduced: a hook on its {path} would not run"
                )
    return is_hooked(*called)


def wants_attentions() -> bool:
    """Whether a transformers model is collecting attention weights, which we never form."""
    capturing = sys.modules.get(_CAPTURING)
    return capturing is not None and "attentions" in (capturing._active_collector.get() or ())


def _hooks(module: nn.Module) -> list[Any]:
    """Leave out those that only count FLOPs, and those that `wants_attentions` covers."""
    forward, backward = module._forward_hooks, module._backward_hooks
    if not (forward or backward or module._forward_pre_hooks or module._backward_pre_hooks):
        return []
    hooks = [
        *module._forward_pre_hooks.values(),
        *forward.values(),
        *module._backward_pre_hooks.values(),
        *backward.values(),
    ]
    return [h for h in hooks if not getattr(h, "__module__", "").startswith(("fvcore", _CAPTURING))]
