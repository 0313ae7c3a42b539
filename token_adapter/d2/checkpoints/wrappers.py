"""Finding the weights in what the usual trainers save around them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# In order of preference: Detectron2, Lightning and MMEngine, PyTorch's recipes, DeepSpeed, others
_WRAPPERS = ("model", "state_dict", "model_state_dict", "module", "model_state", "net", "weights")
_PREFIXES = re.compile(
    r"^((module|model|net|network|_orig_mod|_forward_module)\.)+"
    r"|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def unwrap(contents: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return the tensors under the names that the bare model has."""
    tensors = _tensors(contents)
    if not tensors:
        raise ValueError(f"it holds no weights, under {', '.join(_WRAPPERS)} or at its top")
    plain = {_PREFIXES.sub("", key): torch.as_tensor(value) for key, value in tensors.items()}
    if len(plain) < len(tensors):
        raise ValueError("it holds several models under different prefixes")
    return plain


def _tensors(contents: Mapping[Any, Any], depth: int = 3) -> dict[str, Any]:
    for key in _WRAPPERS if depth else ():
        if isinstance(contents.get(key), Mapping) and (found := _tensors(contents[key], depth - 1)):
            return found
    return {
        key: value
        for key, value in contents.items()
        if isinstance(key, str) and isinstance(value, Tensor | np.ndarray)
    }
