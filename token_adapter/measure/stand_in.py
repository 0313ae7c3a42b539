"""A calibration that is good for timing and counting alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from token_adapter import calibrating
from token_adapter.hosts.calibration import Calibration


def random_calibration(
    model: nn.Module, one_pass: Callable[[], object], stages: Iterable[int]
) -> Calibration:
    """Fit one pass of `model` over one image to a random importance."""

    def importance(_: None) -> Tensor:
        one_pass()
        return torch.rand(8, 8, generator=torch.Generator().manual_seed(0))

    level = calibrating.logger.level
    calibrating.logger.setLevel(logging.ERROR)  # more photos would not help
    try:
        return calibrating.calibrate(model, [None], importance, stages)
    finally:
        calibrating.logger.setLevel(level)
