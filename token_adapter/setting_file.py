"""The file that keeps a setting beside another library's weights. `saving.py` reads it."""

from __future__ import annotations

import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from token_adapter.files import refuse_foreign, write_json

FORMAT = 1
SETTING, CALIBRATION = "token_adapter.json", "token_adapter.calibration"
OWN_INT8 = "_token_adapter_int8_by_us"  # marks a module whose precision `remove` takes back


def write_setting(model: nn.Module, setting: Any, folder: Path) -> None:
    """`setting` is what `patching.setting_of` returns."""
    refuse_foreign(folder / SETTING, _is_setting)
    if setting.calibration is not None:
        setting.calibration.for_spans(setting.spans).save(folder / CALIBRATION)
    contents = {
        "format": FORMAT,
        "spans": [asdict(span) for span in setting.spans],
        "encoder_r": setting.encoder_r,
        "calibrated": setting.calibration is not None,
        "encoder_method": setting.encoder_method,
        "every_block": setting.every_block,
        "int8": [name for name, module in model.named_modules() if OWN_INT8 in vars(module)],
    }
    write_json(folder / SETTING, contents)


def _is_setting(path: Path) -> bool:
    try:
        return {"format", "spans"} <= {*json.loads(path.read_bytes())}
    except (ValueError, TypeError):
        return False


@dataclass(eq=False)
class SavePretrained:
    """Shadows transformers' `save_pretrained`, which knows nothing of the setting."""

    model: nn.Module
    setting: Any

    def __call__(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_main_process", True):
            write_setting(self.model, self.setting, Path(save_directory))
            warnings.warn(
                f"the token reduction is saved as {SETTING}, which from_pretrained does not read: "
                "after it, call token_adapter.load_setting(model, folder)",
                stacklevel=2,
            )
        own: Any = type(self.model)
        return own.save_pretrained(self.model, save_directory, *args, **kwargs)


def keep_on_save(model: nn.Module, setting: Any) -> None:
    """Make `save_pretrained` write the setting too, if the model has that method."""
    if hasattr(type(model), "save_pretrained") and (setting.spans or setting.every_block):
        vars(model).setdefault("save_pretrained", SavePretrained(model, setting))


def forget_on_save(module: nn.Module) -> None:
    if isinstance(vars(module).get("save_pretrained"), SavePretrained):
        del module.save_pretrained
