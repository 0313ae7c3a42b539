"""Giving a model a `Setting`, and taking it away. Every way in ends at `apply_setting`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from token_adapter.blocks.modules import MergesQueries, StopsEarly
from token_adapter.calibration.file import HOW, Calibration, check_weights, load_calibration
from token_adapter.calibration.folding import FoldedEncoder, FoldedSpan
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.hosts.host import idle_view, require
from token_adapter.ops.precision import PRECISIONS, check_precision, require_whole, set_precision
from token_adapter.patch.detectors import ClassHeadForward, blank, class_heads
from token_adapter.patch.forwards import (
    BoundSpan,
    EmbeddingForward,
    Shadow,
    SpanForward,
    TunedForward,
    spans_in,
)
from token_adapter.patch.saved import keep_on_save, read_setting, write_setting
from token_adapter.reduction.methods import is_calibrated
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting

Model = TypeVar("Model", bound=nn.Module)

_APPLIED = "_token_adapter_applied"


class _Unsaid(str):
    """A default that can be told from the same value, given."""


_PAPER, _USUAL_R = _Unsaid("paper"), tuple([0.3, 0.3])  # noqa: C409  (a literal may be shared)


class Applied(NamedTuple):
    setting: Setting = Setting()
    calibration: Calibration | None = None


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
    precision: str | None = None,
) -> Model:
    """Run `l_m` blocks of `stage` on fewer tokens, after its first `l_b`. Works in place.

    `r` is the share of rows and of columns to remove. A plain ViT ignores `stage`. Each of
    `more_spans` is a further span, such as `{"stage": 2, "l_b": 1, "l_m": 1}`, whose other settings
    come from the arguments. `encoder_r` is the share of the finest queries to merge away in our
    MaskDINO's encoder. `focus` needs a `calibration`. Applying again replaces the reduction, and
    the `precision` if one is given. After an error the model is as it was.
    """
    first = Span(method, stage, l_b, l_m, r, rp, eject_threshold, restore, selections)
    keys = asdict(first) | {"more_spans": more_spans, "encoder_r": encoder_r}
    earlier = setting_of(model)
    setting = earlier.with_keys(keys | {"precision": precision or earlier.precision})
    if not setting.reduces:
        find_backbone(model)  # refuse an unsupported model even when no block is asked for
        if method is not _PAPER or r is not _USUAL_R:
            warnings.warn("nothing is reduced, since l_m is 0: say how many blocks", stacklevel=2)
    if isinstance(calibration, str | Path):
        calibration = load_calibration(calibration)
    if calibration is not None:
        check_weights(model, calibration)
    return apply_setting(model, setting, calibration)


def apply_setting(model: Model, setting: Setting, calibration: Calibration | None = None) -> Model:
    """Replace whatever `model` had by `setting`, whole and in place.

    Weights that do not fit the calibration are refused at the first pass, so they may load later.
    A model may have `low_precision_parts(precision)`, in place of its blocks. Unless it has
    `set_input_scale`, scaling its inputs is up to the caller. Only one with `set_zoom` zooms.
    """
    require_whole(model)
    encoders = [module for module in model.modules() if isinstance(module, MergesQueries)]
    if setting.encoder_r and not encoders:
        name = type(model).__name__
        raise UnsupportedModelError(f"ENCODER_R needs this project's MaskDINO, not {name}")
    decoders = [module for module in model.modules() if isinstance(module, StopsEarly)]
    if setting.dec_layers > (depth := min((one.depth for one in decoders), default=0)):
        has = f"has {depth} layers" if decoders else "is not this project's MaskDINO's"
        raise InputError(f"TEST.DEC_LAYERS is {setting.dec_layers}, but the decoder {has}")
    set_zoom = getattr(model, "set_zoom", None)
    if setting.zoom and set_zoom is None:
        raise UnsupportedModelError(
            f"INPUT.ZOOM follows the boxes that prompt a SAM config, and {type(model).__name__} "
            "has none: INPUT.SCALE_TEST alone gives it a smaller input"
        )
    parts, dtype = list[nn.Module](), PRECISIONS[setting.precision]
    if own_parts := getattr(model, "low_precision_parts", None):
        parts = own_parts(setting.precision)
    elif dtype != torch.float32:  # only our operations multiply in it
        setting = replace(setting, every_block=True)
        backbone = find_backbone(model)
        stacks = *backbone.stages, backbone.between, *(encoder.stack() for encoder in encoders)
        parts = [block for stack in stacks for block in stack]
    check_precision(parts, dtype)
    shadows = _shadows(model, setting, calibration)
    stopping = FoldedEncoder(model, _needed(calibration)) if setting.stops_queries else None

    _unpatch(model)  # from here on nothing is refused
    set_precision(model, dtype, parts)
    for shadow in shadows:
        shadow.install()
    for encoder in encoders:
        encoder.merged_share, encoder.fitted = setting.encoder_r, stopping
    for decoder in decoders:
        decoder.last_layer = setting.dec_layers
    if set_input_scale := getattr(model, "set_input_scale", None):
        set_input_scale(setting.scale)
    if set_zoom:
        set_zoom(setting.zoom)
    vars(model)[_APPLIED] = Applied(setting, calibration)
    keep_on_save(model, setting, calibration)
    with suppress(InputError):
        _fold(model)
    return model


def remove(model: Model) -> Model:
    """Take the whole setting away, in place. A model that never had one stays as it is."""
    for part in [module for module in model.modules() if _APPLIED in vars(module)] or [model]:
        apply_setting(part, Setting())
    _unpatch(model)
    return model


def applied_to(model: nn.Module) -> Applied:
    """Return what was last applied to `model`, or to a part of it."""
    return next((vars(m)[_APPLIED] for m in model.modules() if _APPLIED in vars(m)), Applied())


def setting_of(model: nn.Module) -> Setting:
    return applied_to(model).setting


def check_calibration(model: nn.Module) -> None:
    """Refuse, without waiting for a pass, weights that the applied calibration is not for."""
    if calibration := applied_to(model).calibration:
        check_weights(model, calibration)
        _fold(model)


def _fold(model: nn.Module) -> None:
    for span in spans_in(model.modules()):
        if span.fitted is not None:
            span.fitted(span.blocks)
    for module in model.modules():
        if isinstance(module, MergesQueries) and module.fitted is not None:
            module.fitted(module.stack())


def _needed(calibration: Calibration | None) -> Calibration:
    if calibration is None:
        raise InputError(
            f"focus needs a calibration. Run `{HOW}`, and name the file in MODEL.CALIBRATION; "
            "in Python, pass what `token_adapter.calibrate` returns"
        )
    return calibration


def _unpatch(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_APPLIED, None)
        if isinstance(module.forward, Shadow):
            module.forward.uninstall()
        if isinstance(module, MergesQueries):
            module.merged_share, module.fitted = 0.0, None
        if isinstance(module, StopsEarly):
            module.last_layer = 0


def _shadows(model: nn.Module, setting: Setting, calibration: Calibration | None) -> list[Shadow]:
    """Return what stands in for the `forward` of each changed module. All is checked here."""
    if not (setting.spans or setting.every_block):
        return []
    backbone = find_backbone(model)
    host, plan = backbone.host, dict[nn.Module, Shadow]()
    last_start = max((span.l_b for span in setting.spans), default=0)
    for span in setting.spans:
        bound = BoundSpan(span, _blocks_of(span, backbone), hands_on_grid=span.l_b < last_start)
        if is_calibrated(span.method):
            bound.fitted = FoldedSpan(model, _needed(calibration), host, span)
            for head in class_heads(model) if span.end == len(backbone.stages[-1]) else ():
                bound.blank, plan[head] = blank, ClassHeadForward(head)
        for step, block in enumerate(bound.blocks):
            if block in plan:
                raise InputError(f"two spans overlap in stage {span.stage}")
            idle_view(host, block)
            plan[block] = SpanForward(host, block, bound, step)
    if setting.every_block and host.library != "token_adapter":
        for stage in backbone.stages:
            for index, block in enumerate(stage):
                hands_on_grid = index < last_start and not host.is_told_grid
                plan.setdefault(block, TunedForward(host, block, hands_on_grid))
        plan |= {block: TunedForward(host, block, is_between=True) for block in backbone.between}
    if setting.spans and not host.is_told_grid:
        if backbone.patch_embedding is None:
            raise UnsupportedModelError("pass the whole ViT: its patch embedding gives the grid")
        plan[backbone.patch_embedding] = EmbeddingForward(backbone.patch_embedding)
    for module in plan:
        is_free = isinstance(vars(module).get("forward"), Shadow | None)
        require(is_free, module, "something else has already replaced its forward")
    return list(plan.values())


def _blocks_of(span: Span, backbone: Backbone) -> list[nn.Module]:
    blocks = backbone.stack(span.stage)
    if span.end > len(blocks):
        where = backbone.host.layout.describe(span.stage)
        after = ", after the one that pools" * bool(backbone.between and span.stage > 1)
        raise InputError(
            f"L_B + L_M is {span.l_b} + {span.l_m}, but {where} has {len(blocks)} blocks{after}"
        )
    return blocks[span.l_b : span.end]


def save_setting(model: nn.Module, folder: str | Path) -> None:
    """Write what was applied to `model`, with any calibration, into the folder of its weights."""
    write_setting(Path(folder), *applied_to(model))


def load_setting(model: Model, folder: str | Path) -> Model:
    """Apply the setting that was saved in `folder`. Works in place."""
    setting, calibration = read_setting(Path(folder))
    if calibration is not None:
        check_weights(model, calibration)
    return apply_setting(model, setting, calibration)
