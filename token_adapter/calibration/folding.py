"""From a calibration's maps to the layers that predict the tokens that `focus` stops.

Weights may be loaded, cast or moved after a setting is applied, so this happens when they are used.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.calibration.file import ENCODER, HOW, Calibration, check_weights
from token_adapter.calibration.fitting import compose, expand
from token_adapter.errors import InputError
from token_adapter.hosts.backbones import BlockHost
from token_adapter.hosts.host import require
from token_adapter.ops import int8
from token_adapter.ops.backend import is_recording, without_autocast
from token_adapter.ops.versions import weights_version
from token_adapter.reduction.focus import selection_steps
from token_adapter.reduction.shrunk import Selection
from token_adapter.reduction.span import Span

Selections = dict[int, Selection]  # by the step of the span


@dataclass(eq=False)
class Folded(ABC):
    model: nn.Module
    calibration: Calibration
    # By device: the version of the weights, and their selections.
    _cache: dict[torch.device, tuple[Any, Selections]] = field(default_factory=dict, init=False)

    def __call__(self, blocks: Sequence[nn.Module]) -> Selections:
        """Return the selections for `blocks`. Training keeps those of the weights it began with."""
        layer = next(part for part in blocks[0].modules() if isinstance(part, nn.Linear))
        cached_version, selections = self._cache.get(layer.weight.device, (None, {}))
        if selections and (is_recording() or blocks[0].training):
            return selections
        if is_recording():
            raise InputError("run a model with focus once before it is compiled or exported")
        version = weights_version([layer.weight], reads_values=False), int8.is_enabled(layer)
        if version != cached_version:
            check_weights(self.model, self.calibration)
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                without_autocast(layer.weight),
                without_autocast(torch.empty(0)),  # the maps are multiplied on the CPU
            ):
                selections = self._fold(blocks, layer)
            self._cache[layer.weight.device] = version, selections
        return selections

    @abstractmethod
    def _fold(self, blocks: Sequence[nn.Module], template: nn.Linear) -> Selections: ...


@dataclass(eq=False)
class FoldedSpan(Folded):
    host: BlockHost
    span: Span

    def __post_init__(self) -> None:
        if not self.calibration.serves(self.span):
            raise InputError(f"the calibration does not cover {self.span}. Make one: {HOW}")

    def _fold(self, blocks: Sequence[nn.Module], template: nn.Linear) -> Selections:
        steps = selection_steps(self.span)
        return {step: self._selection(step, blocks[step:], template) for step in steps}

    def _selection(self, step: int, blocks: Sequence[nn.Module], template: nn.Linear) -> Selection:
        maps = self.calibration.maps
        width = len(maps[self._name(step, "change")])
        to_input = torch.eye(width + 1, width)  # to a block's normalised input
        total_change, keys_values, changes = torch.zeros_like(to_input), [], []
        for later, block in enumerate(blocks, start=step):
            if later > step:
                to_input = compose(to_input, expand(self._name(later - 1, "next"), maps))
            change = expand(self._name(later, "change"), maps)
            total_change = total_change + compose(to_input, change)
            keys_values.append(_layer(compose(to_input, self._keys_values(block)), template))
            changes.append(_layer(total_change, template))
        scorer = self.calibration.scorer(self._name(step, ""), template.weight.device)
        return Selection(scorer, keys_values, changes)

    def _keys_values(self, block: nn.Module) -> Tensor:
        """Return the block's own map from normalised tokens, (C + 1, 2 C)."""
        view: Any = self.host.idle_view(block)
        norm, qkv = view.norm1, view.qkv
        require(isinstance(norm, nn.LayerNorm), block, "focus needs its norms to be LayerNorm")
        weight = _values(qkv.weight)
        rows, width = slice(len(weight) // 3, None), weight.shape[1]
        weight, bias = weight[rows].t(), 0 if qkv.bias is None else _values(qkv.bias)[rows]
        scale = torch.ones(width) if norm.weight is None else _values(norm.weight)
        shift = torch.zeros(width) if norm.bias is None else _values(norm.bias)
        return torch.cat([scale[:, None] * weight, (bias + shift @ weight)[None]])

    def _name(self, step: int, kind: str) -> str:
        return f"{self.calibration.prefix(self.span.stage)}.{self.span.l_b + step}.{kind}"


@dataclass(eq=False)
class FoldedEncoder(Folded):
    """Each of `changes` is that of one layer, from that layer's own normalised input."""

    def __post_init__(self) -> None:
        if f"{ENCODER}.0.kinds" not in self.calibration.maps:
            raise InputError(f"the calibration does not cover ENCODER_R. Make one: {HOW}")

    def _fold(self, blocks: Sequence[nn.Module], template: nn.Linear) -> Selections:
        maps = self.calibration.maps
        changes = [expand(f"{ENCODER}.{index}.change", maps) for index in range(len(blocks))]
        scorer = self.calibration.scorer(f"{ENCODER}.0.", template.weight.device)
        return {0: Selection(scorer, [], [_layer(change, template) for change in changes])}


def _values(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape) if tensor.is_meta else tensor.detach().float().cpu()


def _layer(affine: Tensor, template: nn.Linear) -> nn.Linear:
    """Make a layer of the same device and precision as `template`."""
    dtype = torch.float32 if int8.is_enabled(template) else template.weight.dtype
    layer = nn.Linear(len(affine) - 1, affine.shape[1], device="meta")
    layer.weight, layer.bias = (
        nn.Parameter(part.contiguous().to(template.weight.device, dtype), requires_grad=False)
        for part in (affine[:-1].t(), affine[-1].clone())
    )
    int8.enable(layer, int8.is_enabled(template))
    return layer
