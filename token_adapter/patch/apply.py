"""Giving a model a `Setting`, and taking it away. Every way in ends at `apply_setting`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from token_adapter.blocks.modules import StopsEarly
from token_adapter.calibration.file import Calibration, check_weights, load_calibration
from token_adapter.calibration.folding import FoldedSpan
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.backbones import run_between_stages
from token_adapter.hosts.discovery import (
    Backbone,
    backbone_of,
    encoder_layers,
    find_backbone,
    has_foreign_parts,
)
from token_adapter.hosts.host import UnknownBlockError
from token_adapter.ops.precision import (
    PRECISIONS,
    check_precision,
    require_whole,
    set_precision,
    unrounded,
)
from token_adapter.patch.deformable import (
    EncoderLayerForward,
    deformable_shadows,
    required_calibration,
)
from token_adapter.patch.detectors import blank, class_heads, score_without_copies
from token_adapter.patch.forwards import (
    BoundSpan,
    Shadow,
    SpanForward,
    embed_with_grid,
    function_of,
    note_library_code,
    run_unreduced,
    spans_in,
)
from token_adapter.patch.saved import SETTING, read_setting, write_setting
from token_adapter.reduction.methods import is_calibrated
from token_adapter.reduction.span import Span
from token_adapter.setting import Setting

Model = TypeVar("Model", bound=nn.Module)

_APPLIED = "_token_adapter_applied"


class Applied(NamedTuple):
    setting: Setting = Setting()
    calibration: Calibration | None = None


def apply(
    model: Model,
    method: str | None = None,
    stage: int = 3,
    l_b: int = 0,
    l_m: int = 0,
    r: Any = None,
    rp: tuple[float, float] = (0.9, 1.0),
    eject_threshold: float = 1.0,
    more_spans: Iterable[Mapping[str, Any]] = (),
    encoder_r: float = 0.0,
    restore: str = "fitted",
    selections: int = 1,
    calibration: Calibration | str | Path | None = None,
    precision: str | None = None,
) -> Model:
    """Run the model on our exact operations, and `l_m` blocks of `stage` on fewer tokens, in place.

    Those blocks follow the stage's first `l_b`. `method` is `paper` by default, and `r`, the share
    of rows and of columns to remove, 0.3. A plain ViT ignores `stage`. Each of `more_spans` is a
    further span, such as `{"stage": 2, "l_b": 1, "l_m": 1}`, whose other settings come from the
    arguments. `encoder_r` is the share of the finest queries to merge away in a deformable
    encoder. `focus` needs a `calibration`. Applying again replaces the reduction, and the
    `precision` if one is given. After an error the model is as it was.
    """
    keys = {"stage": stage, "l_b": l_b, "l_m": l_m, "rp": rp, "eject_threshold": eject_threshold}
    keys |= {"restore": restore, "selections": selections}
    named = {key: value for key, value in (("method", method), ("r", r)) if value is not None}
    keys |= named | {"more_spans": more_spans, "encoder_r": encoder_r}
    earlier = setting_of(model)
    setting = earlier.with_keys(keys | {"precision": precision or earlier.precision})
    setting = replace(setting, every_block=has_foreign_parts(model))
    if named and not setting.reduces:
        warnings.warn("nothing is reduced, since l_m is 0: say how many blocks", stacklevel=2)
    return apply_setting(model, setting, checked_calibration(model, calibration))


def checked_calibration(
    model: nn.Module, calibration: Calibration | str | Path | None
) -> Calibration | None:
    if isinstance(calibration, str | Path):
        calibration = load_calibration(calibration)
    if calibration is not None:
        check_weights(model, calibration)
    return calibration


def apply_setting(model: Model, setting: Setting, calibration: Calibration | None = None) -> Model:
    """Replace whatever `model` had by `setting`, whole and in place.

    Weights that do not fit the calibration are refused at the first pass, so they may load later.
    A model may have `low_precision_parts(precision)`, in place of its blocks. Unless it has
    `set_input_scale`, scaling its inputs is up to the caller. Only one with `set_zoom` zooms.
    """
    require_whole(model)
    decoders = [module for module in model.modules() if isinstance(module, StopsEarly)]
    if setting.dec_layers > (depth := min((decoder.depth for decoder in decoders), default=0)):
        has = f"has {depth} layers" if decoders else "is not this project's MaskDINO's"
        raise InputError(f"TEST.DEC_LAYERS is {setting.dec_layers}, but the decoder {has}")
    set_zoom = getattr(model, "set_zoom", None)
    if setting.zoom and set_zoom is None:
        raise UnsupportedModelError(
            f"INPUT.ZOOM follows the boxes that prompt a SAM config, and {type(model).__name__} "
            "has none: INPUT.SCALE_TEST alone gives it a smaller input"
        )
    parts, dtype = list[nn.Module](), PRECISIONS[setting.precision]
    if low_precision_parts := getattr(model, "low_precision_parts", None):
        parts = low_precision_parts(setting.precision)
    elif dtype != torch.float32:  # only our operations multiply in it
        setting = replace(setting, every_block=True)
        parts = encoder_layers(model)
        backbone = backbone_of(model) if parts else find_backbone(model)
        if backbone is not None:
            parts += [block for stack in (*backbone.stages, backbone.between) for block in stack]
    check_precision(parts, dtype)
    shadows = _block_shadows(model, setting, calibration)
    if setting.every_block or setting.encoder_r:
        shadows += deformable_shadows(model, setting, calibration)

    _unpatch(model)  # from here on nothing is refused
    set_precision(model, dtype, parts)
    for shadow in shadows:
        shadow.install()
    for decoder in decoders:
        decoder.last_layer = setting.dec_layers
    if set_input_scale := getattr(model, "set_input_scale", None):
        set_input_scale(setting.scale)
    if set_zoom:
        set_zoom(setting.zoom)
    vars(model)[_APPLIED] = Applied(setting, calibration)
    if hasattr(type(model), "save_pretrained"):
        vars(model).setdefault("save_pretrained", partial(_save_pretrained, model))
    with suppress(InputError):
        _fold(model)
    return model


def remove(model: Model) -> Model:
    """Take the whole setting away, in place. A model that never had one stays as it is."""
    for part in [module for module in model.modules() if _APPLIED in vars(module)]:
        apply_setting(part, Setting())
    set_precision(model, torch.float32, [])  # of a part, whose setting was applied to the whole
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
        if isinstance(layer := function_of(module), EncoderLayerForward) and layer.index == 0:
            layer.selection(module)


def _unpatch(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_APPLIED, None)
        if isinstance(module.forward, Shadow):
            module.forward.uninstall()
        if isinstance(module, StopsEarly):
            module.last_layer = 0


def _block_shadows(
    model: nn.Module, setting: Setting, calibration: Calibration | None
) -> list[Shadow]:
    """Return what stands in for the `forward` of each changed module of the backbone."""
    if not (setting.spans or setting.every_block):
        return []
    backbone = find_backbone(model) if setting.spans else backbone_of(model)
    if backbone is None:
        return []
    host, shadows = backbone.host, dict[nn.Module, Shadow]()
    last_start = max((span.l_b for span in setting.spans), default=0)
    for span in setting.spans:
        bound = BoundSpan(span, _blocks_of(span, backbone), hands_on_grid=span.l_b < last_start)
        if is_calibrated(span.method):
            bound.fitted = FoldedSpan(model, required_calibration(calibration), host, span)
            for head in class_heads(model) if span.end == len(backbone.stages[-1]) else ():
                bound.blank, shadows[head] = blank, Shadow(head, score_without_copies)
        for step, block in enumerate(bound.blocks):
            if block in shadows:
                raise InputError(f"two spans overlap in stage {span.stage}")
            host.idle_view(block)
            shadows[block] = Shadow(block, SpanForward(host, bound, step), is_exact=False)
    if setting.every_block and host.library != "token_adapter":
        functions = {block: partial(run_between_stages, host) for block in backbone.between}
        for stage in backbone.stages:
            for index, block in enumerate(stage):
                functions[block] = partial(run_unreduced, host, index < last_start)
        for block, function in functions.items():
            try:
                host.idle_view(block)
            except UnknownBlockError:
                raise
            except UnsupportedModelError as reason:
                note_library_code(type(block).__name__, reason)
            else:
                shadows.setdefault(block, Shadow(block, function))
    if setting.spans and not host.is_told_grid:
        if backbone.patch_embedding is None:
            raise UnsupportedModelError("pass the whole ViT: its patch embedding gives the grid")
        shadows[backbone.patch_embedding] = Shadow(backbone.patch_embedding, embed_with_grid)
    return list(shadows.values())


def _blocks_of(span: Span, backbone: Backbone) -> list[nn.Module]:
    blocks = backbone.stack(span.stage)
    if span.end > len(blocks):
        where = f"stage {span.stage}" if backbone.host.is_staged else "the ViT"
        after = ", after the one that pools" if backbone.between and span.stage > 1 else ""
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
    return apply_setting(model, setting, checked_calibration(model, calibration))


def _save_pretrained(model: Any, save_directory: str | Path, *args: Any, **kwargs: Any) -> Any:
    """Shadow transformers' method, to write the setting too, or to overwrite an outdated one."""
    is_applied = any(_APPLIED in vars(module) for module in model.modules())
    is_wanted = is_applied or Path(save_directory, SETTING).exists()
    if is_wanted and kwargs.get("is_main_process", True):
        save_setting(model, save_directory)
    if setting_of(model) != Setting():
        warnings.warn(
            f"the setting is saved as {SETTING}, which from_pretrained does not read: "
            "after it, call token_adapter.load_setting(model, folder)",
            stacklevel=2,
        )
    with unrounded(model):
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)
