"""Loading weights into a model, refusing any that do not fit."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.ops.precision import unrounded

logger = logging.getLogger(__name__)

# Derived from the config, or read only in training.
_OPTIONAL = (
    "relative_position_index",
    "num_batches_tracked",
    "criterion.empty_weight",
    "label_enc.weight",
)


_UNREAD = re.compile(r"^criterion\.|^pixel_(mean|std)$|\.attn_mask$")


class Fit(NamedTuple):
    """How a checkpoint compares with a model."""

    usable: dict[str, Tensor]
    missing: list[str]
    misshapen: list[str]
    unused: list[str]


def compare_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Fit:
    """A tensor that the model has under several names needs only one of them."""
    own = model.state_dict(keep_vars=True)
    aliases = defaultdict(list)
    for name, tensor in own.items():
        aliases[id(tensor)].append(name)
    needless = getattr(model, "unused_weights", ())
    unused = [
        key
        for key in weights
        if not (
            key in own or key.endswith(_OPTIONAL) or key.startswith(needless) or _UNREAD.search(key)
        )
    ]
    fit = Fit({}, [], [], unused)
    for keys in aliases.values():
        key = next((key for key in keys if key in weights), None)
        if key is None:
            if not keys[0].endswith(_OPTIONAL):
                fit.missing.append(keys[0])
        elif weights[key].shape == own[key].shape:
            fit.usable[key] = weights[key]
        elif key.endswith(_OPTIONAL):
            fit.unused.append(key)
        else:
            found, needed = list(weights[key].shape), list(own[key].shape)
            fit.misshapen.append(f"{key} is {found} where the config needs {needed}")
    return fit


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """A tensor that the model has no place for means another model, not a harmless extra."""
    fit = compare_weights(model, weights)
    dropped = [key for key in fit.unused if not key.endswith(_OPTIONAL)]
    damaged = [
        key for key, value in fit.usable.items() if not value.sum(dtype=torch.float32).isfinite()
    ]
    faults = [
        f"{len(keys)} {fault} ({first_few(keys)})"
        for fault, keys in (
            ("missing", fit.missing),
            ("mis-shaped", fit.misshapen),
            ("not in the model", dropped),
            ("not finite", damaged),
        )
        if keys
    ]
    if faults:
        advice = "Use the config that it was trained with"
        if len(faults) == 1 and damaged:
            advice = "Its training diverged, or it is damaged: take an earlier one"
        elif len(faults) == 1 and dropped:
            advice += ". Tensors that only training uses may be deleted from it"
        raise InputError(
            f"the checkpoint {source} does not fit the config: {'; '.join(faults)}. {advice}"
        )
    _check_normalisation(model, weights, source)
    if fit.unused:
        logger.warning(
            "%d tensors of %s are not used: %s", len(fit.unused), source, first_few(fit.unused)
        )
    copy_weights(model, fit.usable)


def _check_normalisation(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Some trainers save these two buffers, which ours take from the config."""
    for name, own in model.named_buffers(recurse=False):
        if name in ("pixel_mean", "pixel_std") and name in weights:
            stored, given = weights[name].flatten().float(), own.flatten().cpu()
            if stored.shape != given.shape or not torch.allclose(stored, given, rtol=1e-3):
                values = ",".join(f"{value:g}" for value in stored.tolist())
                raise InputError(f"{source} comes with MODEL.{name.upper()} [{values}]: set that")


def copy_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    with torch.no_grad(), unrounded(model):
        own = model.state_dict()
        for key, value in weights.items():
            own[key].copy_(value)


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (", ..." if len(names) > 2 else "")
