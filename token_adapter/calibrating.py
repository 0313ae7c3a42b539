"""Watching an unreduced model on a few photos, to learn what `focus` and int8 need."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.errors import InputError, UnsupportedModelError
from token_adapter.hosts.calibration import ENCODER, Calibration
from token_adapter.hosts.calibration import load_calibration as load_calibration
from token_adapter.hosts.carriers import plain
from token_adapter.hosts.discovery import Backbone, find_backbone
from token_adapter.hosts.modules import MergesQueries
from token_adapter.hosts.signatures import named_weights, signature
from token_adapter.ops import int8
from token_adapter.patching import apply_spans, setting_of
from token_adapter.reduction.fitting import Regression, compact
from token_adapter.reduction.focus import standardise

logger = logging.getLogger(__name__)

FEWEST_PHOTOS = 40
TOKENS_PER_PHOTO = 1024
IMPORTANCE_PENALTY, PENALTY = 0.1, 0.02


def calibrate(
    model: nn.Module,
    inputs: Iterable[Any],
    importance: Callable[[Any], Tensor] | None = None,
    stage: int | Iterable[int] = 3,
) -> Calibration:
    """Fit, with no labels and no gradients, what every span of `stage` needs.

    `importance` takes one of `inputs`, runs the model on it once, and maps how much of the result
    depends on each place: (h, w) or (B, h, w), 0 or more, over the whole of the backbone's input.
    By default it is the model's own method of that name.
    """
    importance = importance or getattr(model, "importance", None)
    if not callable(importance):
        raise InputError(
            f"say what in the output of {type(model).__name__} matters: pass importance"
        )
    photos, found = 0, False
    with ExitStack() as context:
        backbone = context.enter_context(_unreduced(model))
        stacks = _watch(model, backbone, [stage] if isinstance(stage, int) else stage, context)
        ranges = context.enter_context(int8.observing(model))
        for one in inputs:
            maps = plain(importance(one)).float()
            if maps.dim() not in (2, 3) or not (maps.isfinite().all() and maps.min() >= 0):
                raise InputError("an importance is a map (h, w) of finite values, 0 or more")
            maps = maps.reshape(-1, 1, *maps.shape[-2:])
            photos, found = photos + len(maps), found or bool(maps.any())
            for stack in stacks:
                stack.learn(maps)
    if not found:
        raise InputError(f"the model finds nothing in these {photos} photos: calibrate on others")
    if photos < FEWEST_PHOTOS:
        logger.warning("calibrated on %d photos; %d to 100 lose less", photos, FEWEST_PHOTOS)
    fitted = {name: value for stack in stacks for name, value in stack.solve()}
    if not all(value.isfinite().all() for value in fitted.values()):
        raise InputError("the model's features are not finite: calibrate in fp32")
    signatures = {name: signature(weight) for name, weight in named_weights(model).items()}
    staged = backbone is not None and backbone.host.layout.most_stages > 1
    return Calibration(fitted, dict(ranges), signatures, type(model).__name__, photos, staged)


class _Stack:
    """Some tokens of one pass, the same before each block and after the last, and their fits."""

    def __init__(
        self, name: str, blocks: Sequence[nn.Module], grid: Callable[..., Tensor], chains: bool
    ) -> None:
        """`grid` takes a block, its tokens and its arguments, and returns (B, h, w, C)."""
        self.name, self.blocks, self.grid, self.chains = name, blocks, grid, chains
        self.seen: list[Tensor] = []
        self.fits = [(Regression(), Regression()) for _ in blocks]
        self.random = torch.Generator().manual_seed(0)

    def watch(self, context: ExitStack) -> None:
        context.enter_context(self.blocks[0].register_forward_pre_hook(self._see, with_kwargs=True))
        for block in self.blocks:
            context.enter_context(block.register_forward_hook(self._see, with_kwargs=True))

    def _see(self, block: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        tokens = args[0] if output is None else output[0] if isinstance(output, tuple) else output
        grid = self.grid(block, plain(tokens), args, kwargs)
        if not self.seen:
            self.size = int(grid.shape[1]), int(grid.shape[2])
            order = torch.randperm(self.size[0] * self.size[1], generator=self.random)
            self.cells = order[:TOKENS_PER_PHOTO].to(grid.device)
        self.seen.append(grid.flatten(1, 2)[:, self.cells].flatten(0, 1).float())

    def learn(self, importance: Tensor) -> None:
        seen, self.seen = self.seen, []
        if len(seen) != len(self.blocks) + 1 or len(seen[0]) != len(importance) * len(self.cells):
            raise InputError(
                "`importance` must run the model once, and return a map for each image"
            )
        wanted = F.adaptive_avg_pool2d(importance.to(seen[0].device), self.size).flatten(1)
        wanted, normalised = wanted[:, self.cells].reshape(-1, 1), list(map(standardise, seen))
        for index, (ahead, change) in enumerate(self.fits):
            following = normalised[index + 1 : index + 1 + self.chains]
            ahead.add(normalised[index], torch.cat([wanted, *following], dim=1))
            # A few tokens change a hundred times more than the rest, and would be all that fits.
            gained = seen[index + 1] - seen[index]
            lengths = torch.linalg.vector_norm(gained, dim=1, keepdim=True).clamp(min=1e-12)
            change.add(
                normalised[index], gained, (lengths.median() / lengths).clamp(max=1).square()
            )

    def solve(self) -> Iterator[tuple[str, Tensor]]:
        for index, (ahead, change) in enumerate(self.fits):
            name = f"{self.name}.{index}"
            yield f"{name}.importance", ahead.solve(IMPORTANCE_PENALTY, slice(1))[:-1, 0].clone()
            yield from compact(f"{name}.change", change.solve(PENALTY)).items()
            if self.chains and index + 1 < len(self.fits):
                yield from compact(f"{name}.next", ahead.solve(PENALTY, slice(1, None))).items()


@contextmanager
def _unreduced(model: nn.Module) -> Iterator[Backbone | None]:
    """Every block runs on our operations, where int8's ranges are seen."""
    try:
        backbone = find_backbone(model)
    except UnsupportedModelError:
        if not any(isinstance(module, MergesQueries) for module in model.modules()):
            raise
        backbone = None
    setting, modes = setting_of(model), {module: module.training for module in model.modules()}
    apply_spans(model, [], every_block=backbone is not None).eval()
    try:
        with torch.no_grad():
            yield backbone
    finally:
        for module, training in modes.items():
            module.training = training
        apply_spans(model, *setting)


def _watch(
    model: nn.Module, backbone: Backbone | None, stages: Iterable[int], context: ExitStack
) -> list[_Stack]:
    stacks = []
    if backbone is not None:
        sizes: list[Any] = []
        if not backbone.host.is_told_grid:
            if backbone.patch_embedding is None:
                raise UnsupportedModelError(
                    "pass the whole ViT: its patch embedding gives the grid"
                )
            hook = backbone.patch_embedding.register_forward_hook
            context.enter_context(hook(lambda _, args, grid: sizes.append(grid.shape[2:])))
        places = {backbone.host.layout.place(stage): backbone.stack(stage) for stage in stages}
        grid = partial(_block_grid, backbone, sizes)
        stacks += [_Stack(f"stack{place}", blocks, grid, True) for place, blocks in places.items()]
    for module in model.modules():
        if isinstance(module, MergesQueries) and module.stack():
            stacks.append(_Stack(ENCODER, module.stack(), partial(_encoder_grid, module), False))
    for stack in stacks:
        stack.watch(context)
    return stacks


def _block_grid(
    backbone: Backbone, sizes: list[Any], block: nn.Module, tokens: Tensor, args: Any, kwargs: Any
) -> Tensor:
    size = backbone.host.unpack(block, *args, **kwargs).size or sizes[-1]
    return backbone.host.flatten(tokens)[:, -size[0] * size[1] :].unflatten(1, size)


def _encoder_grid(
    encoder: MergesQueries, _: nn.Module, tokens: Tensor, args: Any, __: Any
) -> Tensor:
    return encoder.finest(tokens, args)
