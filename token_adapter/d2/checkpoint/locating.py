"""Finding the checkpoint that a config names: a path, a packaged file or a URL."""

from __future__ import annotations

import string
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit

import torch
from detectron2.utils.file_io import PathHandler, PathManager
from filelock import FileLock
from iopath.common.file_io import get_cache_dir

from token_adapter.d2.checkpoint.files import CLASSES_KEY, read_checkpoint, read_record
from token_adapter.errors import InputError
from token_adapter.io.digest import PACKAGE
from token_adapter.io.urls import hide_secrets, hide_url, url_digest, whole_url
from token_adapter.io.writing import replacing

PACKAGED = "token-adapter://"  # files beside the packaged configs
_MODEL_ZOO = "detectron2://", "https://dl.fbaipublicfiles.com/detectron2/"
_REPORTED_DEAD = "rocq.inria.fr/cluster-willow/rstrudel/segmenter"
# Checkpoints from these sources record no classes, so they are not downloaded to look for any.
_PUBLISHERS = "github.com/IDEA-Research/", _REPORTED_DEAD, *_MODEL_ZOO


def recorded_classes(source: str) -> list[dict[str, Any]]:
    """Return the classes that our training saved with the weights, if there are any."""
    if any(publisher in source for publisher in _PUBLISHERS):
        return []
    path = locate(source) if "://" in source else Path(source).expanduser()
    return [dict(category) for category in read_record(path).get(CLASSES_KEY, [])]


def locate(source: str, key: str = "MODEL.WEIGHTS") -> Path:
    """Return the file that `source` names, downloading a URL once."""
    if not source:
        raise InputError(f"{key} is empty: name a checkpoint file or URL")
    if source.startswith(PACKAGED):
        source = str(PACKAGE / "configs" / source.removeprefix(PACKAGED))
    path = _fetch(source, key) if "://" in source else Path(source).expanduser()
    if path.is_dir():
        raise InputError(
            f"{key}: {path} is a folder, and this model needs a checkpoint file. Name a model "
            "folder as the config. One that save_pretrained wrote goes with SAM's or OWL-ViT's "
            "config, or in MODEL.BACKBONE.WEIGHTS"
        )
    if not path.is_file():
        raise InputError(f"{key}: no such file: {hide_url(source)}")
    return path


def _fetch(url: str, key: str) -> Path:
    url = hide_url((whole_url(url) or url).replace(*_MODEL_ZOO, 1))
    if url.lower().startswith(("http://", "https://", "ftp://")):
        return _download(url, key)
    try:  # a scheme that the user has registered with Detectron2
        return Path(PathManager.get_local_path(_with_secret(url)))
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot get {url} ({hide_secrets(str(error))})") from None


def _download(url: str, key: str) -> Path:
    """It is cached by its whole URL, and only if it can be read. `url` has its secret hidden."""
    folder = Path(get_cache_dir(), "token_adapter", url_digest(url))
    try:
        path = folder / (PurePosixPath(urlsplit(url).path).name[-100:].lstrip(".") or "download")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # the other processes of a run wait
            if not path.exists():
                # urllib's errors about spaces and passwords would quote the URL.
                address = quote(_with_secret(url), safe=string.punctuation)
                if urlsplit(address).username:
                    raise ValueError("a user name and password cannot be sent")
                with replacing(path) as scratch:
                    torch.hub.download_url_to_file(address, str(scratch))
                    read_checkpoint(scratch)
    except (OSError, HTTPException, ValueError) as error:
        advice = f"Fetch it another way and set {key} to it"
        if _REPORTED_DEAD in url:
            advice += ": Segmenter's links are reported dead (rstrudel/segmenter, issue 74)"
        raise InputError(f"cannot download {url} ({hide_secrets(str(error))}). {advice}") from None
    return path


def _with_secret(url: str) -> str:
    if (whole := whole_url(url)) is None:
        raise ValueError("its query was not saved, since it may be secret: give the whole URL")
    return whole


class PackagedFiles(PathHandler):
    """They hold part of a model, and Detectron2's checkpointer would leave the rest random."""

    def _get_supported_prefixes(self) -> list[str]:
        return [PACKAGED]

    def _get_local_path(self, path: str, **_: Any) -> Any:
        raise InputError(
            f"Detectron2's checkpointer cannot load {path}: use token_adapter.d2.Predictor, or "
            "load_config on a folder from `token-adapter save-model`"
        )

    _isfile = _exists = _get_local_path
