"""Finished work, kept on disk as it comes, so that an interrupted run goes on where it stopped."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from token_adapter.io.digest import digest, model_digest
from token_adapter.io.writing import refuse_to_replace, replacing

_MARK = b'{"token-adapter '
_HEADING = _MARK + b'resume log": 1}'
_NO_PART_OF_A_RESULT = "IMS_PER_BATCH", "EXPECTED_RESULTS", "EVAL_PERIOD", "TUNED"


def resume_key(model: nn.Module, cfg: Mapping[str, Any] | None, *inputs: Any) -> str:
    """Hash all that stored results depend on: the weights, code and config, and `inputs`."""
    settings = None
    if cfg is not None:
        settings = [
            {key: value for key, value in cfg[node].items() if key not in _NO_PART_OF_A_RESULT}
            for node in ("MODEL", "INPUT", "TEST")
        ] + [cfg["FLOAT32_PRECISION"]]
    return digest(model_digest(model), settings, inputs)


class ResumeLog(Mapping[str, Any]):
    """JSON values by key, one line each, which are read from the disk when they are asked for.

    Only entries with this `run_key` count. Each process of a run is a `writer`, with
    a file of its own, and sees the others' after `reload`. Without a `path` it lives in memory.
    """

    def __init__(self, path: Path | None = None, run_key: str = "", writer: int = 0) -> None:
        self.path, self.run_key = path, run_key
        self._written_file = path.with_name(f"{path.name}.{writer}") if path and writer else path
        self._entries: dict[str, Any] = {}  # a file and an offset or, in memory, the value
        self.reload()

    def reload(self) -> None:
        for path in self._files():
            with path.open("rb") as file:
                if not file.readline(100).startswith(_MARK):
                    refuse_to_replace(path)
                for line in file:
                    with suppress(ValueError, TypeError):  # cut off by an interruption
                        run_key, key, _ = json.loads(line)
                        if run_key == self.run_key:
                            self._entries[key] = path, file.tell() - len(line)

    def add(self, key: str, value: Any) -> None:
        if self._written_file is None:
            self._entries[key] = value
            return
        if not self._written_file.exists():
            with replacing(self._written_file) as scratch:
                scratch.write_bytes(_HEADING)
        with self._written_file.open("ab") as file:
            offset = file.tell() + 1
            file.write(b"\n" + json.dumps([self.run_key, key, value]).encode())
        self._entries[key] = self._written_file, offset

    def discard(self) -> None:
        for path in self._files():
            path.unlink()

    def __getitem__(self, key: str) -> Any:
        if self.path is None:
            return self._entries[key]
        path, offset = self._entries[key]
        with path.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())[2]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _files(self) -> list[Path]:
        if self.path is None:
            return []
        names = re.compile(re.escape(self.path.name) + r"(\.\d+)?")
        return sorted(path for path in self.path.parent.glob("*") if names.fullmatch(path.name))
