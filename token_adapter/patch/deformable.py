"""What shadows the `forward` of a deformable encoder's layers, and of the modules around them."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from token_adapter.blocks.queries import FocusedQueries, MergedQueries
from token_adapter.calibration.file import HOW, Calibration
from token_adapter.calibration.folding import Folded, FoldedEncoder
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.deformable import EncoderHost, defer_to_compiled_op, honour_layer_hooks
from token_adapter.hosts.discovery import (
    encoder_layers,
    find_encoders,
    foreign_attentions,
    unknown_attention,
)
from token_adapter.hosts.heads import faster_forms
from token_adapter.hosts.host import checked_view, require
from token_adapter.ops.backend import note, plain_ops
from token_adapter.patch.forwards import FunctionForward, Shadow, evaluating
from token_adapter.reduction.shrunk import Selection
from token_adapter.setting import Setting

TRIAL_TOLERANCE = 0.01  # of the output's norm, which leaves room for TF32


@dataclass(eq=False)
class EncoderLayerForward(Shadow):
    """One layer of a deformable encoder, on our operations and perhaps on fewer queries."""

    host: EncoderHost
    module: nn.Module
    index: int
    depth: int  # of the encoder
    share: float  # `encoder_r`
    fitted: Folded | None  # with a calibration the queries stop, and are not merged
    is_exact: bool  # so the library's own code may run in its place

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self.host.library != "token_adapter":
                honour_layer_hooks(self.module)
                if self.is_exact:
                    defer_to_compiled_op(self.module.self_attn)
            view, call = self.host.view(self.module), self.host.unpack(self.module, *args, **kwargs)
        except UnsupportedModelError as reason:
            if not self.is_exact:
                raise
            return self.run_library_code(reason, *args, **kwargs)
        # The library's other modules expect its own type. Our encoder's stream has the view's.
        dtype, call = call.tokens.dtype, call._replace(tokens=call.tokens.to(view.dtype))
        if not self.share:
            return self.host.pack(view.on_all(call).to(dtype))
        if self.index == 0 or call.cache.queries is None:
            if selection := self.selection():
                call.cache.queries = FocusedQueries(call, self.share, selection)
            else:
                call.cache.queries = MergedQueries(call, self.share)
        return self.host.pack(call.cache.queries.run(view, call, self.index).to(dtype))

    def selection(self) -> Selection | None:
        """Only the layers' number and device count, and a replica knows no layer but its own."""
        return None if self.fitted is None else self.fitted([self.module] * self.depth)[0]


def encoder_shadows(
    model: nn.Module, setting: Setting, calibration: Calibration | None
) -> list[Shadow]:
    """Return what stands in for the layers of the model's deformable encoders."""
    encoders, shadows = find_encoders(model), list[Shadow]()
    if setting.encoder_r and len(encoders) != 1:
        name, count = type(model).__name__, len(encoders) or "none"
        raise UnsupportedModelError(
            f"ENCODER_R needs one deformable encoder, and {name} has {count}"
        )
    is_exact = not setting.encoder_r and setting.precision in ("fp32", "int8")
    for host, layers in encoders:
        if not (setting.encoder_r or (setting.every_block and host.library != "token_adapter")):
            continue
        fitted = None
        if setting.stops_queries:
            reason = "focus cannot predict its queries: use another method with encoder_r"
            require(not host.is_interleaved, layers[0], reason)
            fitted = FoldedEncoder(model, required_calibration(calibration))
        for index, layer in enumerate(layers):
            checked_view(layer, host.library, partial(host.view, layer))
            shadow = EncoderLayerForward(host, layer, index, len(layers), 0.0, None, is_exact)
            _require_same_output(host, shadow)
            shadows.append(replace(shadow, share=setting.encoder_r, fitted=fitted))
    return shadows


def exact_shadows(model: nn.Module) -> list[Shadow]:
    """Return what stands in for another library's modules around its deformable encoder."""
    if name := unknown_attention(model):
        note(name, "its library's own code (we cannot run this variant)", logging.WARNING)
    in_encoder = {part for layer in encoder_layers(model) for part in layer.modules()}
    shadows: list[Shadow] = [FunctionForward(*form) for form in faster_forms(model)]
    for attention, host in foreign_attentions(model).items():
        if attention not in in_encoder:
            host.check_attention(attention)
            shadows.append(shadow := FunctionForward(attention, host.attend))
            _require_same_output(host, shadow)
    return shadows


def required_calibration(calibration: Calibration | None) -> Calibration:
    if calibration is None:
        raise InputError(
            f"focus needs a calibration. Run `{HOW}`, and name the file in MODEL.CALIBRATION; "
            "in Python, pass what `token_adapter.calibrate` returns"
        )
    return calibration


def _require_same_output(host: EncoderHost, shadow: EncoderLayerForward | FunctionForward) -> None:
    """A fork may keep every name and still compute otherwise, so its code runs once beside ours."""
    module = shadow.module
    is_checked = isinstance(module.forward, Shadow)
    if is_checked or next(module.parameters()).is_meta:
        return
    if not (arguments := host.trial_arguments(module)):
        return
    with evaluating(module), plain_ops(), ExitStack() as context:
        if (attention := getattr(module, "self_attn", None)) and "forward" not in vars(attention):
            _require_same_output(host, inner := FunctionForward(attention, host.attend))
            inner.install()  # so that the rest of the layer is checked even without the op
            context.callback(inner.uninstall)
        try:
            expected = type(module).forward(module, *arguments)
        except (AttributeError, NameError, RuntimeError):
            return  # it needs its compiled op, which is absent or not for this device
        context.close()
        error = (shadow(*arguments) - expected).norm() / expected.norm()
    tolerance = max(TRIAL_TOLERANCE, 10 * torch.finfo(expected.dtype).eps)
    require(bool(error <= tolerance), module, "its output is not that of the original's code")
