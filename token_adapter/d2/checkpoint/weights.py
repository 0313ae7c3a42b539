"""Loading weights into a model, refusing any that do not fit."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.ops.precision import unrounded

BYTES_PER_MAPPING = 200_000_000
# Derived from the config, or read only in training.
_OPTIONAL = (
    "relative_position_index",
    "num_batches_tracked",
    "criterion.empty_weight",
    "label_enc.weight",
)
_UNREAD = re.compile(r"^criterion\.|^pixel_(mean|std)$|\.attn_mask$")


def load_weights(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    source: str,
    ignored: Sequence[str] = (),
    remap: Callable[[], Mapping[str, Tensor]] = dict,
) -> None:
    """A tensor that the model lacks means another model, unless it has an `ignored` prefix.

    `remap` maps the file of `weights` into memory again, so that it is never there whole.
    """
    state = model.state_dict(keep_vars=True)
    aliases = defaultdict(list)  # a tensor that has several names needs only one of them
    for key, tensor in state.items():
        aliases[id(tensor)].append(key)
    usable, missing, misshapen = {}, [], []
    for keys in aliases.values():
        key = next((key for key in keys if key in weights), keys[0])
        if key in weights and weights[key].shape == state[key].shape:
            usable[key] = weights[key]
        elif key in weights and not key.endswith(_OPTIONAL):
            shapes = list(weights[key].shape), list(state[key].shape)
            misshapen.append("{} is {} where the config needs {}".format(key, *shapes))
        elif not key.endswith(_OPTIONAL):
            missing.append(key)
    prefixes = (*getattr(model, "unused_weights", ()), *map(str, ignored))
    extra = [
        key
        for key in weights
        if not (key in state or key.endswith(_OPTIONAL) or key.startswith(prefixes))
        and not _UNREAD.search(key)
    ]
    damaged = [
        key
        for key, tensor in _in_turn(usable, remap)
        if not tensor.sum(dtype=torch.float32).isfinite()
    ]
    faults = {
        "missing": missing,
        "mis-shaped": misshapen,
        "not in the model": extra,
        "not finite": damaged,
    }
    if listed := [
        f"{len(keys)} {name} ({first_few(keys)})" for name, keys in faults.items() if keys
    ]:
        advice = "Use the config that it was trained with"
        if not any(key in state for key in weights):
            advice = "If it is a backbone alone, name it as MODEL.BACKBONE.WEIGHTS"
        elif len(listed) == 1 and damaged:
            advice = "Its training diverged, or it is damaged: take an earlier one"
        elif len(listed) == 1 and extra:
            offer = shlex.quote(json.dumps([*ignored, os.path.commonprefix(extra)]))
            advice += f". If it predicts the same without them, add: MODEL.IGNORED_WEIGHTS {offer}"
        raise InputError(
            f"the checkpoint {source} does not fit the config: {'; '.join(listed)}. "
            f"{_window_advice(weights, state)}{advice}"
        )
    _check_normalisation(model, weights, source)
    with torch.no_grad(), unrounded(model):
        targets = model.state_dict()
        for key, tensor in _in_turn(usable, remap):
            targets[key].copy_(tensor)


def _in_turn(
    weights: Mapping[str, Tensor], remap: Callable[[], Mapping[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the items. Pages that were read stay as long as their mapping, so that is renewed."""
    mapped, bytes_read = weights, 0
    for key, tensor in weights.items():
        if bytes_read > BYTES_PER_MAPPING:
            mapped, bytes_read = remap(), 0
        bytes_read += tensor.nbytes
        yield key, mapped.get(key, tensor)


def _window_advice(weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> str:
    def window(tensors: Mapping[str, Tensor]) -> int | None:
        tables = (tensors[key] for key in tensors if key.endswith("relative_position_bias_table"))
        return next(((math.isqrt(len(table)) + 1) // 2 for table in tables), None)

    if window(weights) and window(state) not in (None, window(weights)):
        return f"Its Swin has MODEL.SWIN.WINDOW_SIZE {window(weights)}, not {window(state)}. "
    return ""


def _check_normalisation(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Some trainers save these two buffers, which ours take from the config."""
    for name, buffer in model.named_buffers(recurse=False):
        if name in ("pixel_mean", "pixel_std") and name in weights:
            stored, given = weights[name].flatten().float(), buffer.flatten().cpu()
            if stored.shape != given.shape or not torch.allclose(stored, given, rtol=1e-3):
                values = ",".join(f"{value:g}" for value in stored.tolist())
                raise InputError(f"{source} comes with MODEL.{name.upper()} [{values}]: set that")


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")
