"""Finished work, kept on disk as it comes, so that an interrupted run goes on where it stopped."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from token_adapter.io.writing import refuse_to_replace, replacing

_MARK = b'{"token-adapter '
_HEADING = _MARK + b'resume log": 1}'


class ResumeLog(Mapping[str, Any]):
    """JSON values by key, one line each, which are read from the disk when they are asked for.

    Only entries with this `digest` of their inputs count. Each process of a run is a `writer`, with
    a file of its own, and sees the others' after `reload`. Without a `path` it lives in memory.
    """

    def __init__(self, path: Path | None = None, digest: str = "", writer: int = 0) -> None:
        self.path, self.digest = path, digest
        self._own = path and path.with_name(path.name + f".{writer}" * bool(writer))
        self._entries: dict[str, Any] = {}  # a file and an offset or, in memory, the value
        self.reload()

    def reload(self) -> None:
        for path in self._files():
            with path.open("rb") as file:
                if not file.readline(100).startswith(_MARK):
                    refuse_to_replace(path)
                for line in file:
                    with suppress(ValueError, TypeError):  # cut off by an interruption
                        digest, key, _ = json.loads(line)
                        if digest == self.digest:
                            self._entries[key] = path, file.tell() - len(line)

    def add(self, key: str, value: Any) -> None:
        if self._own is None:
            self._entries[key] = value
            return
        if not self._own.exists():
            with replacing(self._own) as scratch:
                scratch.write_bytes(_HEADING)
        with self._own.open("ab") as file:
            offset = file.tell() + 1
            file.write(b"\n" + json.dumps([self.digest, key, value]).encode())
        self._entries[key] = self._own, offset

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
