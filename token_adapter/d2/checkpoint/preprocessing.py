"""The preprocessing that comes with a model in a folder or on the model hub."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from token_adapter.d2.checkpoint.repository import read_settings, repository_file
from token_adapter.errors import InputError

logger = logging.getLogger(__name__)

_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
_MODES = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class Normalisation(NamedTuple):
    """For RGB values from 0 to 255."""

    mean: list[float]
    std: list[float]

    def is_close(self, other: Normalisation) -> bool:
        return np.allclose(self, other, rtol=1e-3, atol=1e-2)

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in self)
        return f"MODEL.PIXEL_MEAN [{mean}] MODEL.PIXEL_STD [{std}]"


IMAGENET = Normalisation([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])


class Preprocessing(NamedTuple):
    source: str
    normalisation: Normalisation
    usual: Normalisation  # of the model's family
    settings: dict[str, Any]  # of its image processor; empty if it has none

    def require(self, name: str, *allowed: Any) -> None:
        """Refuse a step of the image processor that we do not have. Unset, it is the usual."""
        if (value := self.settings.get(name)) is not None and value not in allowed:
            raise InputError(
                f"the image processor of {self.source} has {name} {value}, and we can follow only "
                f"{' or '.join(map(str, allowed))}. Change it there, or run the model in "
                "transformers and call token_adapter.apply on it"
            )

    def mode(self, usual: str) -> str:
        """Return the filter that it resizes with."""
        self.require("resample", *_MODES)
        return _MODES.get(self.settings.get("resample", -1), usual)

    def chosen(self, given: Normalisation) -> Normalisation:
        """Take the config's values or the image processor's: whichever are not the usual ones."""
        stored = self.normalisation
        if given.is_close(stored) or not self.settings:
            return given
        if given.is_close(self.usual):
            return stored
        if not stored.is_close(self.usual):
            raise self.contradicted(given)
        logger.warning("the config has %s, though %s comes with %s", given, self.source, stored)
        return given

    def contradicted(self, given: object) -> InputError:
        return InputError(
            f"{self.source} comes with INPUT.FORMAT RGB {self.normalisation}, but the config "
            f"has {given}: set those, or remove yours"
        )


def read_preprocessing(source: str, key: str, usual: Normalisation) -> Preprocessing:
    """Read it where a whole processor, an image processor or timm saves it."""
    settings = None
    path = repository_file(source, key, _PROCESSOR, _IMAGE_PROCESSOR)
    if path and path.name == _PROCESSOR:
        settings = read_settings(source, _PROCESSOR, key).get("image_processor")
    settings = settings or read_settings(source, _IMAGE_PROCESSOR, key)
    if not settings and (timm := read_settings(source, "config.json", key).get("pretrained_cfg")):
        settings = {"image_mean": timm.get("mean"), "image_std": timm.get("std")}
    try:
        return Preprocessing(source, _normalisation(settings, usual), usual, settings)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{key}: the image processor of {source} is damaged: {error}") from error


def _normalisation(settings: dict[str, Any], usual: Normalisation) -> Normalisation:
    steps = {
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": np.divide(usual.mean, 255),
        "image_std": np.divide(usual.std, 255),
    }
    steps |= {name: value for name, value in settings.items() if value is not None}
    unit = 1 / steps["rescale_factor"] if steps["do_rescale"] else 1
    values = (steps["image_mean"], steps["image_std"]) if steps["do_normalize"] else (0, 1)
    mean, std = (np.broadcast_to(np.multiply(value, unit, dtype=float), 3) for value in values)
    if not (np.isfinite([mean, std]).all() and std.all()):
        raise ValueError("it needs finite means, and deviations other than 0")
    return Normalisation(mean.tolist(), std.tolist())


def honour_normalisation(model: nn.Module, preprocessing: Preprocessing) -> None:
    """Give a meta-architecture, which has the config's values so far, those that count."""
    buffers = [model.get_buffer(f"pixel_{name}") for name in Normalisation._fields]
    given = Normalisation(*(buffer.flatten().tolist() for buffer in buffers))
    for buffer, values in zip(buffers, preprocessing.chosen(given), strict=True):
        buffer.copy_(torch.tensor(values).view_as(buffer))
