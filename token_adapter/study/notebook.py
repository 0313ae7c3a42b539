"""A search's measurements, kept in a file as they come, so that it can resume."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from token_adapter.files import refuse_foreign, write_text
from token_adapter.study.metrics import Tally, tally_from_lists

FORMAT = 1
_START = '{"token-adapter search": '


class Measurement(NamedTuple):
    seconds: float
    tallies: dict[str, Tally]


class Notebook:
    """One JSON line per pass. A file for another `key`, or in another format, starts afresh."""

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self.path, self._pages = path, dict[str, dict[int, Measurement]]()
        self.resumed = 0  # passes
        if path is None:
            return
        refuse_foreign(path, _is_notebook)
        heading = f'{_START}{FORMAT}, "key": {json.dumps(key)}}}'
        first, *lines = path.read_bytes().split(b"\n") if path.exists() else [b""]
        if first != heading.encode():
            write_text(path, heading)
            return
        for line in lines:
            with suppress(ValueError):  # cut off by an interruption
                name, image, seconds, tallies = json.loads(line)
                own = {metric: tally_from_lists(parts) for metric, parts in tallies.items()}
                self[name][image] = Measurement(seconds, own)
                self.resumed += 1

    def __getitem__(self, name: str) -> dict[int, Measurement]:
        """Return what is known of one setting, by image."""
        return self._pages.setdefault(name, {})

    def add(self, name: str, image: int, measurement: Measurement) -> None:
        self[name][image] = measurement
        if self.path:
            tallies = {k: [part.tolist() for part in v] for k, v in measurement.tallies.items()}
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([name, image, measurement.seconds, tallies]))


def _is_notebook(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()
