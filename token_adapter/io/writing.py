"""The one way to write: whole or not at all, and never over an input or a file that is not ours."""

from __future__ import annotations

import json
import math
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import FileLock, Timeout

from token_adapter.errors import InputError
from token_adapter.io.digest import file_digest

LEDGER, LOCK = ".token-adapter-written", ".token-adapter-lock"
EARLIER = "earlier"  # the folder to which results move that a run has outdated
_PARTIAL = ".partial-"
_ADOPTED = ""  # the ledger's name for having taken over an earlier release's files


class Outputs:
    """The files that we write below `folder`. Within `with`, no other run can write there.

    A ledger holds the hash of each file written, so one that was edited since is the user's too.
    `inputs` are the files that the command reads. `recorded` are hashes from a manifest.
    """

    def __init__(
        self, folder: Path, inputs: Iterable[Path] = (), recorded: Mapping[str, str] = {}
    ) -> None:
        self.folder, self.inputs = folder, {path.resolve() for path in inputs}
        self._written = defaultdict(set, {name: {hashed} for name, hashed in recorded.items()})
        self._lock = FileLock(folder / LOCK, timeout=0)
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in (folder / LEDGER).read_bytes().splitlines():
                with suppress(ValueError):  # cut off by an interruption
                    name, hashed = json.loads(line)
                    self._written[name].add(hashed)

    def __enter__(self) -> Outputs:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"another run is writing to {self.folder}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def is_input(self, name: str | Path) -> bool:
        return (self.folder / name).resolve() in self.inputs

    def check(self, *names: str | Path) -> None:
        """Refuse now, and not after the work, if one of these files may not be replaced."""
        for name in names:
            path, known = self.folder / name, self._written.get(Path(name).as_posix())
            if not path.exists():
                continue
            if self.is_input(name):
                refuse_to_replace(path, "is an input of this command")
            if not (known and path.is_file() and file_digest(path) in known):
                refuse_to_replace(path)

    def written_files(self, *tops: str) -> list[str]:
        """List the files that are as we wrote them, at these names or in these folders."""
        return [
            name
            for name, known in self._written.items()
            if name.partition("/")[0] in tops
            and (self.folder / name).is_file()
            and not self.is_input(name)
            and file_digest(self.folder / name) in known
        ]

    def adopt(self, names: Iterable[str]) -> None:
        """Take over files of which an earlier release kept no record. It works once in a folder."""
        if _ADOPTED not in self._written:
            for name in {*names} - self._written.keys():
                self._record(name, file_digest(self.folder / name))
            self._record(_ADOPTED, "")

    @contextmanager
    def writing(self, name: str | Path) -> Iterator[Path]:
        """Yield a scratch path, which becomes the file `name` if the block succeeds."""
        self.check(name)
        with replacing(self.folder / name) as scratch:
            yield scratch
            self._record(Path(name).as_posix(), file_digest(scratch))

    def write_bytes(self, name: str | Path, contents: bytes) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(contents)

    def write_text(self, name: str | Path, text: str) -> None:
        self.write_bytes(name, text.encode())

    def write_json(self, name: str | Path, value: Any, indent: int | None = 2) -> None:
        self.write_text(name, json_text(value, indent))

    def remove(self, name: str | Path) -> None:
        self.check(name)
        (self.folder / name).unlink(missing_ok=True)

    def move_aside(self, names: Iterable[str]) -> Path:
        """Move these files into a new folder below `earlier`, and return that."""
        folders = (self.folder / EARLIER / str(number) for number in count(1))
        folder = next(folder for folder in folders if not folder.exists())
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).rename(folder / name)
        return folder

    def _record(self, name: str, hashed: str) -> None:
        if hashed not in self._written[name]:
            with (self.folder / LEDGER).open("a") as ledger:
                ledger.write("\n" + json.dumps([name, hashed]))
            self._written[name].add(hashed)


def output_file(path: Path, inputs: Iterable[Path] = ()) -> Outputs:
    """Return the outputs of the folder of `path`, having checked that it may be written."""
    outputs = Outputs(path.parent, inputs)
    outputs.check(path.name)
    return outputs


def refuse_to_replace(path: Path, reason: str = "is not as this program wrote it") -> NoReturn:
    raise InputError(f"{path} {reason}, so it is not replaced: move it, or choose another output")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, which becomes `path` if the block succeeds.

    It checks nothing, so outside this file it is for our own caches and for checked folders.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent.resolve())
    scratch = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")
    with _claim(scratch):
        try:
            yield scratch
            if scratch.is_dir() and path.exists():
                # Not under a scratch name yet: if the run is killed now, this is the only copy.
                replaced = path.rename(path.with_name(f".replaced{scratch.name}"))
                scratch.rename(path)
                replaced.rename(scratch)
            else:
                scratch.replace(path)
        except OSError as error:
            if error.errno and str(error.filename or scratch).startswith(str(scratch)):
                error.filename = str(path)  # a full disk names no file
            raise


@contextmanager
def _claim(scratch: Path) -> Iterator[None]:
    """Lock a scratch path, and then remove it. The lock of a process that is killed ends too."""
    lock = scratch.with_name(f"{scratch.name[: len(_PARTIAL) + 12]}.lock")
    with FileLock(lock, timeout=0):
        try:
            yield
        finally:
            if scratch.is_dir():
                shutil.rmtree(scratch)
            scratch.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


@cache
def _remove_abandoned(folder: Path) -> None:
    """Remove what killed runs have left, once for each folder that this process writes to."""
    for scratch in folder.glob(_PARTIAL + "[0-9a-f]" * 12 + "*"):
        with suppress(OSError), _claim(scratch):  # it is in use, or another user's
            pass


def save_tensors(contents: object, path: Path) -> None:
    """`torch.save`, but a full disk is an OSError."""
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # closing the archive fails too, and hides the cause
            raise error.__context__ or error from None


def json_text(value: Any, indent: int | None = 2) -> str:
    """Return strict JSON: a metric that is undefined (NaN) becomes null."""
    return json.dumps(_without_nan(value), indent=indent) + "\n"


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
