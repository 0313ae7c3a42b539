"""Saving the setting of another library's model, and applying it again."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from torch import nn

from token_adapter.errors import InputError
from token_adapter.hosts.calibration import load_calibration
from token_adapter.hosts.folding import check_weights
from token_adapter.ops.linear import set_precision
from token_adapter.patching import Model, Setting, apply_spans, remove, setting_of
from token_adapter.setting_file import CALIBRATION, FORMAT, OWN_INT8, SETTING, write_setting
from token_adapter.settings import Span


def save_setting(model: nn.Module, folder: str | Path) -> None:
    """Write what was applied to `model`, with any calibration, into the folder of its weights."""
    write_setting(model, setting_of(model), Path(folder))


def load_setting(model: Model, folder: str | Path) -> Model:
    """Apply the setting that was saved in `folder`. Works in place."""
    path = Path(folder, SETTING)
    if not path.is_file():
        raise InputError(f"{folder} has no {SETTING}: save_setting writes it")
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            raise ValueError(f"it has format {saved['format']}, and needs a newer Token Adapter")
        setting = Setting(
            tuple(Span(**span) for span in saved["spans"]),
            saved["encoder_r"],
            load_calibration(Path(folder, CALIBRATION)) if saved["calibrated"] else None,
            saved["every_block"],
            saved["encoder_method"],
        )
        narrowed = [model.get_submodule(name) for name in saved["int8"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot apply {path}: {error}") from error
    if setting.calibration is not None:
        check_weights(model, setting.calibration)
    remove(model)
    for module in narrowed:
        set_precision(module, torch.int8)
        vars(module)[OWN_INT8] = True
    return apply_spans(model, *setting)
