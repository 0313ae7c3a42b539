"""Loading transformers' own models, from the model hub or a folder."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from token_adapter.d2.checkpoint.preprocessing import IMAGENET, read_preprocessing
from token_adapter.d2.checkpoint.repository import (
    is_repository,
    read_settings,
    repository_file,
    weight_files,
)
from token_adapter.d2.checkpoint.weights import first_few
from token_adapter.errors import InputError
from token_adapter.hosts.versions import require_library
from token_adapter.io.urls import hide_url
from token_adapter.ops.linear import linear


def load_pretrained(class_name: str, source: str, key: str = "MODEL.WEIGHTS") -> Any:
    """Return the model in float32 and eval mode. It and the checkpoint have the same tensors."""
    with _loading(source, key) as (transformers, folder):
        weight_files(source, key)
        model_class = getattr(transformers, class_name)
        config = transformers.AutoConfig.from_pretrained(folder)
        # SAM 2 is published with its parts for video, which its class knows to leave out.
        if config.model_type.removesuffix("_video") != model_class.config_class.model_type:
            raise InputError(
                f"{key}: {source} holds a {config.model_type} model, not a {class_name}. Name a "
                "config for that model, or call token_adapter.accelerate on it in transformers"
            )
        if getattr(config, "quantization_config", None):
            raise InputError(f"{key}: {source} is quantised. Name the model that it was made from")
        model, report = model_class.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    faults = {
        "tensors that a {} would drop": report["unexpected_keys"],
        "tensors of a {} missing": report["missing_keys"],
        "tensors of the wrong shape for a {}": [name for name, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        if names:
            raise InputError(
                f"{key}: {source} has {len(names)} {fault.format(class_name)} "
                f"({first_few(sorted(names))}). Merge an adapter such as LoRA, as peft's "
                "merge_and_unload() does, and save the whole model again with save_pretrained"
            )
    return model.eval()


def load_tokenizer(source: str, key: str = "MODEL.WEIGHTS") -> Any:
    with _loading(source, key) as (transformers, folder):
        repository_file(source, key, "tokenizer_config.json")
        vocabulary = repository_file(source, key, "tokenizer.json", "vocab.json")
        if vocabulary and vocabulary.name == "vocab.json":  # the older format has more files
            for name in ("merges.txt", "special_tokens_map.json"):
                repository_file(source, key, name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what an absent vocabulary gives
        raise InputError(f"{key}: {source} has no tokenizer; save it there with save_pretrained")
    return tokenizer


def copy_pretrained(source: str, destination: Path, key: str = "MODEL.WEIGHTS") -> None:
    """Copy a model's settings, vocabulary and weights into a new folder."""
    with _loading(source, key) as (_, folder):
        # These bring what the hub's cache still lacks.
        weights = weight_files(source, key)
        read_preprocessing(source, key, IMAGENET)
        if "text_config" in read_settings(source, "config.json", key):
            load_tokenizer(source, key)
    destination.mkdir()
    for path in (*folder.glob("*.json"), *folder.glob("*.txt"), *weights):
        shutil.copyfile(path, destination / path.name)


@contextmanager
def _loading(source: str, key: str) -> Iterator[tuple[Any, Path]]:
    """Yield transformers and the model's folder. Given a hub name, it would wait for the hub."""
    try:
        transformers = require_library("transformers", "Run `pip install transformers --upgrade`")
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from error
    if not is_repository(source) or not (config := repository_file(source, key, "config.json")):
        raise InputError(
            f"{key} must name a hub model, or a folder that save_pretrained wrote: "
            f"got {hide_url(source)!r}"
        )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # we refuse what its load report would only list
    try:
        yield transformers, config.parent
    except InputError:
        raise
    except Exception as error:  # each decoder raises its own kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{key}: cannot load {source}: {cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


class _TunedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self)


def tune_linear_layers(module: nn.Module) -> None:
    """Send the products of a library's module to the tuned operation. Results stay the same."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _TunedLinear
