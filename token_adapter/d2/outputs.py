"""An output folder: one run at a time, and never over a file that we did not write."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from token_adapter.errors import InputError
from token_adapter.files import file_digest, json_text, refuse_foreign, replacing

LEDGER, LOCK = ".token-adapter-written", ".token-adapter-lock"


class Outputs:
    """A ledger holds the hash of each file written, so a file edited since is the user's too.

    `is_ours` recognises files from before there was a ledger. The lock is held within `with`.
    """

    def __init__(self, folder: Path, is_ours: Callable[[Path], bool] = lambda _: False) -> None:
        self.folder, self._is_ours = folder, is_ours
        self._lock = FileLock(folder / LOCK, timeout=0)
        self._written: dict[str, set[str]] = defaultdict(set)

    def __enter__(self) -> Outputs:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"another run is writing to {self.folder}") from error
        with suppress(FileNotFoundError):
            for line in (self.folder / LEDGER).read_bytes().splitlines():
                with suppress(ValueError):  # cut off by an interruption
                    name, digest = json.loads(line)
                    self._written[name].add(digest)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def check(self, *names: str | Path) -> None:
        """Refuse now, and not after the work, if one of these files may not be replaced."""
        for name in names:
            refuse_foreign(self.folder / name, self._wrote)

    def _wrote(self, path: Path) -> bool:
        digests = self._written.get(path.relative_to(self.folder).as_posix(), ())
        return (bool(digests) and file_digest(path) in digests) or self._is_ours(path)

    @contextmanager
    def replacing(self, name: str | Path) -> Iterator[Path]:
        """Yield a scratch path, which becomes the file `name` if the block succeeds."""
        self.check(name)
        with replacing(self.folder / name) as scratch:
            yield scratch
            key, digest = Path(name).as_posix(), file_digest(scratch)
            if digest not in self._written[key]:
                with (self.folder / LEDGER).open("a") as ledger:
                    ledger.write("\n" + json.dumps([key, digest]))
                self._written[key].add(digest)

    def write_text(self, name: str | Path, text: str) -> None:
        with self.replacing(name) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def write_json(self, name: str | Path, value: Any, indent: int | None = 2) -> None:
        self.write_text(name, json_text(value, indent))
