"""Switching reduction on and off in a model."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.calibration import HOW, Calibration, load_calibration
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.hosts.folding import FoldedEncoder, FoldedSpan, check_weights
from token_adapter.hosts.forwards import FORWARDS, EmbeddingForward, SpanForward, TunedForward
from token_adapter.hosts.host import idle_view, require
from token_adapter.hosts.modules import MergesQueries
from token_adapter.ops import int8
from token_adapter.ops.linear import set_precision
from token_adapter.reduction.table import METHODS
from token_adapter.setting_file import OWN_INT8, forget_on_save, keep_on_save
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
    calibration: Calibration | None = None
    every_block: bool = False
    encoder_method: str = "adaptive"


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
    calibration: Calibration | str | Path | None = None,
) -> Model:
    """Run `l_m` blocks of `stage` on fewer tokens, after its first `l_b`. Works in place.

    `r` is the share of rows and of columns to remove. A plain ViT ignores `stage`. Each of
    `more_spans` is a further span, such as `{"stage": 2, "l_b": 1, "l_m": 1}`, whose other settings
    come from the arguments. `encoder_r` is the share of the finest queries to merge away in our
    MaskDINO's encoder. `focus` needs a `calibration`. Applying again replaces the earlier
    setting. After an error the model is as it was.
    """
    first = Span(method, stage, l_b, l_m, r, rp, eject_threshold, restore, selections)
    spans = [first, *map(first.updated, more_spans)]
    if not encoder_r:
        find_backbone(model)  # refuse an unsupported model even when no block is asked for
        if (method is not _PAPER or r is not _USUAL_R) and not any(span.l_m for span in spans):
            warnings.warn("nothing is reduced, since l_m is 0: say how many blocks", stacklevel=2)
    if isinstance(calibration, str | Path):
        calibration = load_calibration(calibration)
    if calibration is not None:
        check_weights(model, calibration)
    every_block = setting_of(model).every_block
    return apply_spans(model, spans, encoder_r, calibration, every_block, first.method)


def apply_spans(
    model: Model,
    spans: Iterable[Span],
    encoder_r: float = 0.0,
    calibration: Calibration | None = None,
    every_block: bool = False,
    encoder_method: str = "adaptive",
) -> Model:
    """Like `apply`, given the spans. `every_block` puts the other blocks on our operations too.

    Weights that do not fit the calibration are refused at the first pass, so they may load later.
    """
    check_ratio("ENCODER_R", encoder_r)
    encoders = [module for module in model.modules() if isinstance(module, MergesQueries)]
    if encoder_r and not encoders:
        name = type(model).__name__
        raise UnsupportedModelError(f"ENCODER_R needs this project's MaskDINO, not {name}")
    spans = tuple(span for span in spans if span.l_m)
    setting = Setting(spans, encoder_r, calibration, every_block, encoder_method)
    plan = _plan(model, setting) if spans or every_block else {}
    stopping = {
        encoder: FoldedEncoder(model, _needed(calibration, encoder_method), encoder.stack())
        for encoder in encoders
        if encoder_r and METHODS[encoder_method].calibrated
    }
    has_ranges = calibration is not None and calibration.model == type(model).__name__
    if calibration and has_ranges:
        int8.use_ranges(model, calibration.ranges)
    _unpatch(model, forget_ranges=not has_ranges)
    for module, forward in plan.items():
        module.forward = forward
    for encoder in encoders:
        encoder.merged_share, encoder.fitted = encoder_r, stopping.get(encoder)
    vars(model)[_SETTING] = setting
    keep_on_save(model, setting)
    with suppress(InputError):
        _fold(model)
    return model


def check_calibration(model: nn.Module) -> None:
    """Refuse, without waiting for a pass, weights that the applied calibration is not for."""
    if calibration := setting_of(model).calibration:
        check_weights(model, calibration)
        _fold(model)


def _fold(model: nn.Module) -> None:
    for module in model.modules():
        owner = module if isinstance(module, MergesQueries) else span_starting_at(module)
        if owner is not None and owner.fitted is not None:
            owner.fitted()


def _needed(calibration: Calibration | None, method: str) -> Calibration:
    if calibration is None:
        raise InputError(
            f"{method} needs a calibration. Run `{HOW}`, and name the file in MODEL.CALIBRATION; "
            "in Python, pass what `token_adapter.calibrate` returns"
        )
    return calibration


def setting_of(model: nn.Module) -> Setting:
    """Return what was last applied to `model`, or to a part of it."""
    return next((vars(m)[_SETTING] for m in model.modules() if _SETTING in vars(m)), Setting())


def remove(model: Model) -> Model:
    """Undo `apply`, in place. A model that was never changed stays as it is."""
    _unpatch(model, forget_ranges=True)
    for module in model.modules():
        if vars(module).pop(OWN_INT8, False):
            set_precision(module, torch.float32)
    return model


def _unpatch(model: nn.Module, forget_ranges: bool) -> None:
    for module in model.modules():
        if vars(module).pop(_SETTING, Setting()).calibration and forget_ranges:
            int8.use_ranges(module, None)
        forget_on_save(module)
        if isinstance(vars(module).get("forward"), FORWARDS):
            del module.forward
        if isinstance(module, MergesQueries):
            module.merged_share, module.fitted = 0.0, None


def span_starting_at(module: nn.Module) -> SpanForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, SpanForward) and forward.blocks else None


def _plan(model: nn.Module, setting: Setting) -> dict[nn.Module, Any]:
    """Return the `forward` that each changed module gets. Everything is checked here."""
    backbone = find_backbone(model)
    host, plan = backbone.host, dict[nn.Module, Any]()
    last_start = max((span.l_b for span in setting.spans), default=0)
    for span in setting.spans:
        blocks, fitted = _blocks_of(span, backbone), None
        if METHODS[span.method].calibrated:
            fitted = FoldedSpan(
                model, _needed(setting.calibration, span.method), blocks, host, span
            )
        for index, block in enumerate(blocks):
            if block in plan:
                raise InputError(f"two spans overlap in stage {span.stage}")
            idle_view(host, block)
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


def _blocks_of(span: Span, backbone: Backbone) -> Sequence[nn.Module]:
    blocks = backbone.stack(span.stage)
    if span.l_b + span.l_m > len(blocks):
        where = backbone.host.layout.describe(span.stage)
        raise InputError(
            f"L_B + L_M is {span.l_b} + {span.l_m}, but {where} has {len(blocks)} blocks"
        )
    return blocks[span.l_b : span.l_b + span.l_m]
