"""Switching reduction on and off in a model."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.hosts.forwards import FORWARDS, EmbeddingForward, SpanForward, TunedForward
from token_adapter.hosts.host import Call, Host, require
from token_adapter.hosts.modules import MergesQueries
from token_adapter.settings import Span, check_ratio

Model = TypeVar("Model", bound=nn.Module)

_SETTING = "_token_adapter_setting"


class _Unsaid(str):
    """A default that can be told from the same value, given."""


_PAPER, _USUAL_R = _Unsaid("paper"), tuple([0.3, 0.3])  # noqa: C409  (a literal may be shared)


class Setting(NamedTuple):
    """The arguments of `apply_spans`."""

    spans: tuple[Span, ...] = ()
    encoder_r: float = 0.0
    calibration: Any = None
    every_block: bool = False


def apply(
    model: Model,
    method: str = _PAPER,
    stage: int = 3,
    l_b: int = 0,
    l_m: int = 0,
    r: Any = _USUAL_R,
    rp: tuple[float, float] = (0.9, 1.0),
    eject_threshold: float = 1.0,
    more_spans: Iterable[Mapping[str, Any]] = (),
    encoder_r: float = 0.0,
    restore: str = "fitted",
    selections: int = 1,
    calibration: Any = None,
) -> Model:
    """Run `l_m` blocks of `stage` on fewer tokens, after its first `l_b`. Works in place.

    `r` is the share of rows and of columns to remove. A plain ViT ignores `stage`. Each of
    `more_spans` is a further span, such as `{"stage": 2, "l_b": 1, "l_m": 1}`, whose other settings
    come from the arguments. `encoder_r` is the share of the finest queries to merge away in our
    MaskDINO's encoder. Applying again replaces the earlier setting. After an error the model is
    as it was.
    """
    first = Span(method, stage, l_b, l_m, r, rp, eject_threshold, restore, selections)
    spans = [first, *map(first.updated, more_spans)]
    if not encoder_r:
        find_backbone(model)  # refuse an unsupported model even when no block is asked for
        if (method is not _PAPER or r is not _USUAL_R) and not any(span.l_m for span in spans):
            warnings.warn("nothing is reduced, since l_m is 0: say how many blocks", stacklevel=2)
    return apply_spans(model, spans, encoder_r, calibration, setting_of(model).every_block)


def apply_spans(
    model: Model,
    spans: Iterable[Span],
    encoder_r: float = 0.0,
    calibration: Any = None,
    every_block: bool = False,
) -> Model:
    """Like `apply`, given the spans. `every_block` puts the other blocks on our operations too."""
    check_ratio("ENCODER_R", encoder_r)
    encoders = [module for module in model.modules() if isinstance(module, MergesQueries)]
    if encoder_r and not encoders:
        name = type(model).__name__
        raise UnsupportedModelError(f"ENCODER_R needs this project's MaskDINO, not {name}")
    setting = Setting(
        tuple(span for span in spans if span.l_m), encoder_r, calibration, every_block
    )
    plan = _plan(find_backbone(model), setting) if setting.spans or every_block else {}
    remove(model)
    for module, forward in plan.items():
        module.forward = forward
    for encoder in encoders:
        encoder.merged_share = encoder_r
    vars(model)[_SETTING] = setting
    return model


def setting_of(model: nn.Module) -> Setting:
    """Return what was last applied to `model`, or to a part of it."""
    return next((vars(m)[_SETTING] for m in model.modules() if _SETTING in vars(m)), Setting())


def remove(model: Model) -> Model:
    """Undo `apply`, in place. A model that was never changed stays as it is."""
    for module in model.modules():
        vars(module).pop(_SETTING, None)
        if isinstance(vars(module).get("forward"), FORWARDS):
            del module.forward
        if isinstance(module, MergesQueries):
            module.merged_share = 0.0
    return model


def span_starting_at(module: nn.Module) -> SpanForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, SpanForward) and forward.blocks else None


def _plan(backbone: Backbone, setting: Setting) -> dict[nn.Module, Any]:
    """Return the `forward` that each changed module gets. Everything is checked here."""
    host, plan = backbone.host, dict[nn.Module, Any]()
    last_start = max((span.l_b for span in setting.spans), default=0)
    for span in setting.spans:
        blocks, fitted = _blocks_of(span, backbone), None
        for index, block in enumerate(blocks):
            if block in plan:
                raise InputError(f"two spans overlap in stage {span.stage}")
            _check_view(host, block)
            around = blocks[index + 1 :], blocks[:index]
            plan[block] = SpanForward(
                host, block, [] if index else blocks, span, *around, fitted, span.l_b < last_start
            )
    if setting.every_block and host.library != "token_adapter":
        for stage in backbone.stages:
            for index, block in enumerate(stage):
                hands_on_grid = index < last_start and not host.is_told_grid
                plan.setdefault(block, TunedForward(host, block, hands_on_grid))
    if setting.spans and not host.is_told_grid:
        if backbone.patch_embedding is None:
            raise UnsupportedModelError("pass the whole ViT: its patch embedding gives the grid")
        plan[backbone.patch_embedding] = EmbeddingForward(backbone.patch_embedding)
    for module in plan:
        ours = isinstance(vars(module).get("forward"), (*FORWARDS, type(None)))
        require(ours, module, "something else has already replaced its forward")
    return plan


def _check_view(host: Host, block: nn.Module) -> None:
    # Dropout matters only when the block runs, and a new model is in training mode until then.
    training, block.training = block.training, False
    try:
        host.view(block, Call(torch.empty(0), (1, 1)))
    except AttributeError as error:
        require(False, block, f"this version of its library is laid out differently ({error})")
    finally:
        block.training = training


def _blocks_of(span: Span, backbone: Backbone) -> Sequence[nn.Module]:
    blocks = backbone.stack(span.stage)
    if span.l_b + span.l_m > len(blocks):
        where = backbone.host.layout.describe(span.stage)
        raise InputError(
            f"L_B + L_M is {span.l_b} + {span.l_m}, but {where} has {len(blocks)} blocks"
        )
    return blocks[span.l_b : span.l_b + span.l_m]
