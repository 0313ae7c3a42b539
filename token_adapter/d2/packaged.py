"""What Detectron2's own checkpointer is told when it meets one of our packaged files."""

from __future__ import annotations

from typing import Any

from detectron2.utils.file_io import PathHandler

from token_adapter.d2.checkpoints.files import PACKAGED
from token_adapter.errors import InputError


class PackagedFiles(PathHandler):
    """They hold part of a model, and that checkpointer would leave the rest random."""

    def _get_supported_prefixes(self) -> list[str]:
        return [PACKAGED]

    def _get_local_path(self, path: str, **_: Any) -> Any:
        raise InputError(
            f"Detectron2's checkpointer cannot load {path}: use token_adapter.d2.Predictor, or "
            "load_config on a folder from `token-adapter save-model`"
        )

    _isfile = _exists = _get_local_path
