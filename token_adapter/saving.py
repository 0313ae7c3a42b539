"""Saving the setting of another library's model, and applying it again."""

from __future__ import annotations

import json
from pathlib import Path

from torch import nn

from token_adapter.errors import InputError
from token_adapter.patching import Model, apply_spans, setting_of
from token_adapter.setting_file import CALIBRATION, FORMAT, SETTING, write_setting
from token_adapter.settings import Span


def save_setting(model: nn.Module, folder: str | Path) -> None:
    """Write what was applied to `model`, with any calibration, into the folder of its weights."""
    write_setting(setting_of(model), Path(folder))


def load_setting(model: Model, folder: str | Path) -> Model:
    """Apply the setting that was saved in `folder`. Works in place."""
    path = Path(folder, SETTING)
    if not path.is_file():
        raise InputError(f"{folder} has no {SETTING}: save_setting writes it")
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            raise ValueError(f"it has format {saved['format']}, and needs a newer Token Adapter")
        spans = [Span(**span) for span in saved["spans"]]
        encoder_r, every_block = saved["encoder_r"], saved["every_block"]
        calibration = Path(folder, CALIBRATION) if saved["calibrated"] else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return apply_spans(model, spans, encoder_r, calibration, every_block)
