"""Switching reduction on and off in a model."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts import swin, vit
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.hosts.libraries import own
from token_adapter.hosts.libraries.host import Call, Host, require
from token_adapter.hosts.modules import MergesQueries
from token_adapter.ops.windows import Size
from token_adapter.settings import Span, check_ratio

Model = TypeVar("Model", bound=nn.Module)

MOST_PREFIX_TOKENS = 16

# Other libraries' ViT blocks get a flat list of tokens. Their patch embedding leaves its grid here.
_embedded = threading.local()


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
    encoder_r: float = 0.0,
) -> Model:
    """Run `l_m` blocks of `stage` on fewer tokens, after its first `l_b`. Works in place.

    `r` is the share of rows and of columns to remove. A plain ViT ignores `stage`. Each of
    `more_spans` is a further span, such as `{"stage": 2, "l_b": 1, "l_m": 1}`, whose other settings
    come from the arguments. `encoder_r` is the share of the finest queries to merge away in our
    MaskDINO's encoder. Applying again replaces the earlier setting. After an error the model is
    as it was.
    """
    first = Span(method, stage, l_b, l_m, r, rp, eject_threshold)
    spans = [first, *map(first.updated, more_spans)]
    if not encoder_r:
        find_backbone(model)  # refuse an unsupported model even when no block is asked for
    return apply_spans(model, spans, encoder_r)


def apply_spans(model: Model, spans: Iterable[Span], encoder_r: float = 0.0) -> Model:
    """Like `apply`, given the spans."""
    check_ratio("ENCODER_R", encoder_r)
    encoders = [module for module in model.modules() if isinstance(module, MergesQueries)]
    if encoder_r and not encoders:
        name = type(model).__name__
        raise UnsupportedModelError(f"ENCODER_R needs this project's MaskDINO, not {name}")
    spans = [span for span in spans if span.l_m]
    plan = _plan(find_backbone(model), spans) if spans else {}
    remove(model)
    for module, forward in plan.items():
        module.forward = forward
    for encoder in encoders:
        encoder.merged_share = encoder_r
    return model


def remove(model: Model) -> Model:
    """Undo `apply`, in place. A model that was never changed stays as it is."""
    for module in model.modules():
        if isinstance(vars(module).get("forward"), SpanForward | _NoteGrid):
            del module.forward
        if isinstance(module, MergesQueries):
            module.merged_share = 0.0
    return model


@dataclass(eq=False)
class SpanForward:
    """Shadows a block's `forward`. A span's first block runs all of it, and the others pass."""

    host: Host
    block: nn.Module
    blocks: Sequence[nn.Module]  # empty for all but the first
    span: Span

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.blocks:
            return self.host.pack(args[0])
        tokens, size, views = self.read(*args, **kwargs)
        if self.host.is_swin:
            grid = tokens.reshape(tokens.shape[0], *size, -1)
            return self.host.pack(swin.run_span(grid, views, self.span).reshape(tokens.shape))
        return self.host.pack(vit.run_span(tokens, size, views, self.span))

    def read(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Size, list[Any]]:
        """Turn the first block's arguments into tokens, their grid, and a view of each block."""
        call = self.host.unpack(self.block, *args, **kwargs)
        noted: Size = (0, 0) if call.size else getattr(_embedded, "size", (0, 0))
        size = call.size or noted
        if call.size is None:
            fits = size[0] and 0 <= call.tokens.shape[1] - size[0] * size[1] <= MOST_PREFIX_TOKENS
            require(bool(fits), self.block, "its tokens are not the grid of the patch embedding")
        return call.tokens, size, [self.host.view(block, call) for block in self.blocks]


def span_starting_at(module: nn.Module) -> SpanForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, SpanForward) and forward.blocks else None


@dataclass(eq=False)
class _NoteGrid:
    convolution: nn.Conv2d

    def __call__(self, images: Tensor) -> Tensor:
        grid = type(self.convolution).forward(self.convolution, images)
        _embedded.size = int(grid.shape[2]), int(grid.shape[3])
        return grid


def _plan(backbone: Backbone, spans: Sequence[Span]) -> dict[nn.Module, Any]:
    """Return the `forward` that each changed module gets. Everything is checked here."""
    host, plan = backbone.host, dict[nn.Module, Any]()
    for span in spans:
        blocks = _blocks_of(span, backbone)
        for index, block in enumerate(blocks):
            if block in plan:
                raise InputError(f"two spans overlap in stage {span.stage}")
            _check_view(host, block)
            plan[block] = SpanForward(host, block, [] if index else blocks, span)
    if not host.is_swin and not isinstance(host, own.Vit):
        if backbone.patch_embedding is None:
            raise UnsupportedModelError("pass the whole ViT: its patch embedding gives the grid")
        plan[backbone.patch_embedding] = _NoteGrid(backbone.patch_embedding)
    for module in plan:
        ours = isinstance(vars(module).get("forward"), SpanForward | _NoteGrid | None)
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


def _blocks_of(span: Span, backbone: Backbone) -> list[nn.Module]:
    stages, is_swin = backbone.stages, backbone.host.is_swin
    if is_swin and span.stage > len(stages):
        raise InputError(f"STAGE is {span.stage}, but the backbone has {len(stages)} stages")
    blocks = stages[span.stage - 1 if is_swin else 0]
    if span.l_b + span.l_m > len(blocks):
        where = f"stage {span.stage}" if is_swin else "the ViT"
        raise InputError(
            f"L_B + L_M is {span.l_b} + {span.l_m}, but {where} has {len(blocks)} blocks"
        )
    return blocks[span.l_b : span.l_b + span.l_m]
