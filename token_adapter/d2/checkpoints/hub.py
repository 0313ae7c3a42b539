"""Loading transformers' own models, from the model hub or a folder."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.errors import InputError
from token_adapter.ops.linear import linear

_FILES = ["*.json", "*.txt", "model*.safetensors"]


def load_pretrained(class_name: str, source: str, key: str = "MODEL.WEIGHTS") -> Any:
    """Return the model in float32 and eval mode, with every one of its weights loaded."""
    with _loading(source, key) as (transformers, place):
        kind = getattr(transformers, class_name)
        found = transformers.AutoConfig.from_pretrained(place).model_type
        if found.removesuffix("_video") != kind.config_class.model_type:  # SAM 2 has both
            raise InputError(f"{key}: {source} holds a {found} model, not a {class_name}")
        model, report = kind.from_pretrained(place, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{key}: {source} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.eval()


def load_tokenizer(source: str, key: str = "MODEL.WEIGHTS") -> Any:
    with _loading(source, key) as (transformers, place):
        tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what an absent vocabulary gives
        raise InputError(f"{key}: {source} has no tokenizer; save it there with save_pretrained")
    return tokenizer


def copy_pretrained(source: str, folder: Path, key: str = "MODEL.WEIGHTS") -> None:
    """Copy a model's settings, vocabulary and weights into a new folder."""
    with _loading(source, key) as (_, place):
        if not Path(place).is_dir():
            place = import_module("huggingface_hub").snapshot_download(place, allow_patterns=_FILES)
    weights = [] if any(Path(place).glob("*.safetensors")) else ["pytorch_model*.bin"]
    folder.mkdir()
    for pattern in _FILES + weights:
        for path in Path(place).glob(pattern):
            shutil.copyfile(path, folder / path.name)


@contextmanager
def _loading(source: str, key: str) -> Iterator[tuple[Any, str]]:
    if find_spec("transformers") is None:
        raise InputError("this model needs transformers: run `pip install transformers`")
    folder = Path(source).expanduser()
    is_folder = bool(source) and folder.is_dir()
    if not is_folder and (folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)):
        raise InputError(f"{key} must name a hub model or a folder, got {source!r}")
    transformers = import_module("transformers")
    transformers.logging.disable_progress_bar()
    try:
        yield transformers, str(folder) if is_folder else source
    except InputError:
        raise
    except Exception as error:  # the hub's client and each decoder raise their own kinds
        if is_folder:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{key}: cannot load the folder {source}: {cause}") from error
        raise InputError(
            f"cannot get {source} from the model hub ({type(error).__name__}). Copy its files "
            f"into a folder and add `{key} that/folder` to the command"
        ) from error


class _TunedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self)


def tune_linear_layers(module: nn.Module) -> None:
    """Send the products of a library's module to the tuned operation. Results stay the same."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _TunedLinear
