"""What shadows the `forward` of a deformable encoder's layers, and of the modules around them."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from token_adapter.blocks.hooks import has_hooks, honour_hooks, is_hooked
from token_adapter.blocks.queries import FocusedQueries, MergedQueries
from token_adapter.calibration.file import HOW, Calibration
from token_adapter.calibration.folding import Folded, FoldedEncoder
from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.deformable import EncoderHost, defer_to_compiled_op, honour_attention_hooks
from token_adapter.hosts.discovery import find_encoders, foreign_attentions, unknown_attention
from token_adapter.hosts.heads import faster_forms
from token_adapter.hosts.host import require
from token_adapter.ops.backend import plain_ops
from token_adapter.ops.self_check import random_source
from token_adapter.patch.forwards import Shadow, evaluating, function_of, note_library_code
from token_adapter.reduction.shrunk import Selection
from token_adapter.setting import Setting

FORK_TOLERANCE = 0.01  # of the output's norm, which leaves room for TF32


@dataclass(eq=False)
class EncoderLayerForward:
    """One layer of a deformable encoder, on our operations and perhaps on fewer queries."""

    host: EncoderHost
    index: int = 0
    depth: int = 1  # of the encoder
    share: float = 0.0  # `encoder_r`
    fitted: Folded | None = None  # with a calibration the queries stop, and are not merged

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.host.library != "token_adapter":
            attention = layer.self_attn
            is_plain = function_of(attention) is not None and not has_hooks(attention)
            require(is_plain, layer, "a hook on its self_attn would not run")
            honour_hooks(layer, attention)
            honour_attention_hooks(attention)
            if layer.forward.is_exact:
                defer_to_compiled_op(attention)
        view, call = self.host.view(layer), self.host.unpack(layer, *args, **kwargs)
        # The library's other modules expect its own type. Our encoder's stream has the view's.
        dtype, call = call.tokens.dtype, call._replace(tokens=call.tokens.to(view.dtype))
        if not self.share:
            return self.host.pack(view.on_all(call).to(dtype))
        if self.index == 0 or call.cache.queries is None:
            if selection := self.selection(layer):
                call.cache.queries = FocusedQueries(call, self.share, selection)
            else:
                call.cache.queries = MergedQueries(call, self.share)
        return self.host.pack(call.cache.queries.run(view, call, self.index).to(dtype))

    def selection(self, layer: nn.Module) -> Selection | None:
        """Only the layers' number and device count, and a replica knows no layer but its own."""
        return None if self.fitted is None else self.fitted([layer] * self.depth)[0]


def deformable_shadows(
    model: nn.Module, setting: Setting, calibration: Calibration | None
) -> list[Shadow]:
    """Return what stands in for the model's deformable parts, and for the modules around them."""
    encoders = find_encoders(model)
    if setting.encoder_r and len(encoders) != 1:
        name, count = type(model).__name__, len(encoders) or "none"
        raise UnsupportedModelError(
            f"ENCODER_R needs one deformable encoder, and {name} has {count}"
        )
    if variant := unknown_attention(model):
        note_library_code(variant, "we cannot run this variant")
    shadows = [Shadow(module, function) for module, function in faster_forms(model)]
    for attention, host in foreign_attentions(model).items():
        host.require_usual(attention)
        shadows.append(Shadow(attention, host.attend))
        _check_fork(host, attention)
    is_exact = not setting.encoder_r and setting.precision in ("fp32", "int8")
    for host, layers in encoders:
        if host.library == "token_adapter" and not setting.encoder_r:
            continue
        fitted = None
        if setting.stops_queries:
            reason = "focus cannot predict its queries: use another method with encoder_r"
            require(not host.is_interleaved, layers[0], reason)
            fitted = FoldedEncoder(model, required_calibration(calibration))
        for index, layer in enumerate(layers):
            host.checked_view(layer, partial(host.view, layer))
            forward = EncoderLayerForward(host, index, len(layers), setting.encoder_r, fitted)
            shadows.append(Shadow(layer, forward, is_exact))
            _check_fork(host, layer)
    return shadows


def required_calibration(calibration: Calibration | None) -> Calibration:
    if calibration is None:
        raise InputError(
            f"focus needs a calibration. Run `{HOW}`, and name the file in MODEL.CALIBRATION; "
            "in Python, pass what `token_adapter.calibrate` returns"
        )
    return calibration


def _check_fork(host: EncoderHost, module: Any) -> None:
    """A fork may keep every name and still compute otherwise, so its code runs once beside ours."""
    attention = getattr(module, "self_attn", module)
    weight = attention.value_proj.weight
    if host.library or weight.is_meta or function_of(module) or is_hooked(*module.children()):
        return
    random, levels = random_source(weight.device), attention.n_levels
    tokens, positions = random(2, 2, 12 * levels, weight.shape[1]).to(weight.dtype)
    references = random(2, 12 * levels, levels, 2).sigmoid().to(weight.dtype)
    sizes = torch.tensor([[3, 4]] * levels, device=weight.device)
    geometry = sizes, 12 * torch.arange(levels, device=weight.device), random(2, 12 * levels) > 1
    with evaluating(module), plain_ops():
        fork = copy.copy(module)
        if module is attention:
            arguments = positions, references, tokens, *geometry
            actual = host.attend(module, *arguments)
        else:
            arguments = tokens, positions, references, *geometry
            actual = host.view(module).on_all(host.unpack(module, *arguments))
            vars(fork)["self_attn"] = partial(host.attend, attention)  # which needs no compiled op
        try:
            expected = type(fork).forward(fork, *arguments)
        except (AttributeError, NameError, RuntimeError):
            return  # it needs its compiled op, which is absent or not for this device
    tolerance = max(FORK_TOLERANCE, 10 * torch.finfo(expected.dtype).eps)
    is_close = bool((actual - expected).norm() <= tolerance * expected.norm())
    require(is_close, module, "its output is not that of the original's code")
