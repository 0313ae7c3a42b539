"""The files that keep a setting beside another library's weights."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from token_adapter.calibration.file import Calibration, load_calibration
from token_adapter.errors import InputError
from token_adapter.io.digest import file_digest
from token_adapter.io.writing import Outputs
from token_adapter.setting import Setting

FORMAT = 2
SETTING, CALIBRATION = "token_adapter.json", "token_adapter.calibration"


def write_setting(folder: Path, setting: Setting, calibration: Calibration | None) -> None:
    outputs = Outputs(folder, recorded=_earlier_files(folder))
    outputs.check(SETTING, CALIBRATION)
    if calibration is not None:
        outputs.write_bytes(CALIBRATION, calibration.for_setting(setting).to_bytes())
    contents = {"format": FORMAT, **setting.to_json(), "calibrated": calibration is not None}
    outputs.write_json(SETTING, contents)
    if calibration is None:
        outputs.remove(CALIBRATION)


def read_setting(folder: Path) -> tuple[Setting, Calibration | None]:
    path = folder / SETTING
    if not path.is_file():
        raise InputError(f"{folder} has no {SETTING}: save_setting writes it")
    try:
        saved = json.loads(path.read_bytes())
        if (version := saved.pop("format")) > FORMAT:
            raise ValueError(f"it has format {version}, and needs a newer Token Adapter")
        if version == 1:  # it listed the modules that ran in int8
            saved["precision"] = "int8" if saved.pop("int8") else "fp32"
        calibration = load_calibration(folder / CALIBRATION) if saved.pop("calibrated") else None
        return Setting.from_json(saved), calibration
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot apply {path}: {error}") from error


def _earlier_files(folder: Path) -> dict[str, str]:
    """A setting that can be read is ours, even in a folder that came without its ledger."""
    with suppress(InputError):
        names = [SETTING] if read_setting(folder)[1] is None else [SETTING, CALIBRATION]
        return {name: file_digest(folder / name) for name in names}
    return {}
