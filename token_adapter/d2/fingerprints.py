"""Hashing what a result depends on, so that stored work is reused only for the same inputs."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from token_adapter.d2.config.loading import PACKAGE
from token_adapter.files import file_digest
from token_adapter.hosts.calibration import locate_calibration


def fingerprint(*parts: Any) -> str:
    """Hash nested plain values and tensors. A `Path` stands for its file's contents."""
    digest = hashlib.sha256()
    for piece in _pieces(parts):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple) and not {*map(type, value)} <= {int, float, str}:
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, Path):
        yield file_digest(value).encode()
    else:
        yield f"{list(value) if isinstance(value, tuple) else value!r},".encode()


def model_fingerprint(cfg: CfgNode, model: nn.Module) -> str:
    """Hash all that a model's outputs depend on but its input: settings, weights and code."""
    settings = {key: cfg[key] for key in ("MODEL", "INPUT", "TEST")}
    settings["TEST"] = {
        k: v for k, v in cfg.TEST.items() if k not in ("EXPECTED_RESULTS", "EVAL_PERIOD")
    }
    calibration = cfg.MODEL.CALIBRATION and locate_calibration(cfg.MODEL.CALIBRATION)
    return fingerprint(settings, calibration, model.state_dict(), code_fingerprint(model))


def code_fingerprint(model: nn.Module) -> str:
    """Hash this package, torch's version, and the files that define the model's modules."""
    modules = {inspect.getmodule(type(module)) for module in model.modules()}
    names = sorted(filter(None, (getattr(module, "__file__", None) for module in modules)))
    files = [path for path in map(Path, names) if path.is_file()]
    return fingerprint(torch.__version__, _package_fingerprint(), files)


@cache
def _package_fingerprint() -> str:
    return fingerprint(sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "projects").rglob("*.py")}))
