"""Listing the files that folders stand for, and saying what is left out."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from token_adapter.errors import InputError


class Listing:
    """Takes the files that pass `is_wanted`, which are called `wanted`, as in "photos"."""

    def __init__(
        self, is_wanted: Callable[[Path], bool], wanted: str, outputs: Iterable[Path] = ()
    ) -> None:
        self.is_wanted, self.wanted = is_wanted, wanted
        self.outputs = {folder.resolve() for folder in outputs}
        self.left_out: dict[str, dict[Path, None]] = defaultdict(dict)  # by reason, in order

    def files(self, sources: Iterable[Path], limit: int | None = None) -> list[Path]:
        """List the named files, whatever they are, and the wanted ones below the named folders."""
        return list(islice(self._each_once(sources), limit))

    def report(self) -> None:
        if self.left_out:
            print(self._summary(), file=sys.stderr)

    def _summary(self) -> str:
        parts = []
        for reason, paths in self.left_out.items():
            more = ", ..." if len(paths) > 1 else ""
            parts.append(f"{len(paths)} {reason} ({next(iter(paths)).name!r}{more})")
        return "left out: " + "; ".join(parts)

    def _each_once(self, sources: Iterable[Path]) -> Iterator[Path]:
        seen = set()
        for source in sources:
            path = None
            for path in self._below(source, set()) if source.is_dir() else [source]:
                if path not in seen:
                    seen.add(path)
                    yield path
            if path is None:
                rest = f"; {self._summary()}" if self.left_out else ""
                raise InputError(f"there are no {self.wanted} in {source}{rest}")

    def _below(self, folder: Path, visited: set[Path]) -> Iterator[Path]:
        visited.add(folder.resolve())
        try:
            entries = [(path, path.is_dir()) for path in sorted(folder.iterdir())]
        except OSError:
            self.left_out["that cannot be listed"][folder] = None
            return
        for path, is_folder in entries:
            if reason := self._reason(path, is_folder, visited):
                self.left_out[reason][path] = None
            elif is_folder:
                yield from self._below(path, visited)
            else:
                yield path

    def _reason(self, path: Path, is_folder: bool, visited: set[Path]) -> str | None:
        if path.name.startswith("."):
            return "hidden"
        if is_folder:
            if path.resolve() in self.outputs:
                return "of this command's own output"
            return "linked twice" if path.resolve() in visited else None
        is_special = path.exists() and not path.is_file()  # reading a pipe would never end
        return f"other than {self.wanted}" if is_special or not self.is_wanted(path) else None
