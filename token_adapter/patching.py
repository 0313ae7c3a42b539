"""Switching reduction on and off in a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.modules import SwinBlock
from token_adapter.hosts.swin import run_span
from token_adapter.settings import Span

Model = TypeVar("Model", bound=nn.Module)


class _Forward:
    """Shadows a block's `forward`. A span's first block runs all of it; the others pass."""

    def __init__(self, blocks: Sequence[SwinBlock], span: Span) -> None:
        self.blocks, self.span = blocks, span

    def __call__(self, grid: Tensor) -> Tensor:
        if not self.blocks:
            return grid
        return run_span(grid, [block.view() for block in self.blocks], self.span)


def apply(
    model: Model,
    method: str = "paper",
    stage: int = 3,
    l_b: int = 0,
    l_m: int = 0,
    r: tuple[float, float] = (0.3, 0.3),
    rp: tuple[float, float] = (0.9, 1.0),
    eject_threshold: float = 1.0,
    more_spans: Iterable[Mapping[str, Any]] = (),
) -> Model:
    """Run `l_m` blocks of `stage` on fewer tokens, after its first `l_b`. Works in place.

    `r` is the share of rows and of columns to remove. Each of `more_spans` is a further span,
    such as `{"stage": 2, "l_b": 1, "l_m": 1}`, whose other settings come from the arguments.
    Applying again replaces the earlier setting. After an error the model is as it was.
    """
    first = Span(method, stage, l_b, l_m, r, rp, eject_threshold)
    return apply_spans(model, [first, *map(first.updated, more_spans)])


def apply_spans(model: Model, spans: Iterable[Span]) -> Model:
    """Like `apply`, with settings that are already checked."""
    stages = _stages(model)
    plan: dict[nn.Module, _Forward] = {}
    for span in spans:
        for index, block in enumerate(blocks := _blocks_of(span, stages)):
            if block in plan:
                raise InputError(f"two spans overlap in stage {span.stage}")
            plan[block] = _Forward([] if index else blocks, span)
    remove(model)
    for module, forward in plan.items():
        module.forward = forward
    return model


def remove(model: Model) -> Model:
    """Undo `apply`, in place. A model that was never changed stays as it is."""
    for module in model.modules():
        if isinstance(vars(module).get("forward"), _Forward):
            del module.forward
    return model


def _stages(model: nn.Module) -> list[list[SwinBlock]]:
    children = (
        [child for child in module.children() if isinstance(child, SwinBlock)]
        for module in model.modules()
    )
    stages = [blocks for blocks in children if blocks]
    if not stages:
        name = type(getattr(model, "backbone", model)).__name__
        raise UnsupportedModelError(f"{name} cannot be reduced: it has no Swin blocks")
    return stages


def _blocks_of(span: Span, stages: list[list[SwinBlock]]) -> list[SwinBlock]:
    if not span.l_m:
        return []
    if span.stage > len(stages):
        raise InputError(f"STAGE is {span.stage}, but the backbone has {len(stages)} stages")
    blocks = stages[span.stage - 1]
    if span.l_b + span.l_m > len(blocks):
        raise InputError(
            f"L_B + L_M is {span.l_b} + {span.l_m}, but stage {span.stage} has {len(blocks)} blocks"
        )
    return blocks[span.l_b : span.l_b + span.l_m]
