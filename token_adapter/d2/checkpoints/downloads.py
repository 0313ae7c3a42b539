"""Downloading a file once. It is cached by its whole URL, and only if it can be read."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import torch
from filelock import FileLock
from iopath.common.file_io import get_cache_dir

from token_adapter.errors import InputError
from token_adapter.files import replacing

_REPORTED_DEAD = "rocq.inria.fr/cluster-willow/rstrudel/segmenter"


def download(url: str, key: str, read: Callable[[Path], object]) -> Path:
    """`read` raises a ValueError that says what is wrong with a file."""
    folder = Path(get_cache_dir(), "token_adapter", hashlib.sha256(url.encode()).hexdigest()[:32])
    try:
        path = folder / (PurePosixPath(urlsplit(url).path).name[-100:].lstrip(".") or "download")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # the other processes of a run wait
            if not path.exists():
                with replacing(path) as scratch:
                    torch.hub.download_url_to_file(url, str(scratch))
                    read(scratch)
    except (OSError, HTTPException, ValueError) as error:
        dead = "Segmenter's published links are reported dead (rstrudel/segmenter, issue 74). "
        raise InputError(
            f"cannot download {url} ({error}). {dead * (_REPORTED_DEAD in url)}"
            f"Fetch it another way and set {key} to it"
        ) from error
    return path
