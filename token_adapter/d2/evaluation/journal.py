"""A record of each finished image, so that an interrupted evaluation goes on where it stopped."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from token_adapter.d2.data.coco_format import Record


@dataclass(frozen=True)
class _Stored:
    """Stands in for a long text in a journal file, which `str` reads back."""

    path: Path
    offset: int
    evaluator: int
    key: str

    def __str__(self) -> str:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return json.loads(file.readline())[1][self.evaluator][self.key]


class Journal(DatasetEvaluator):
    """Runs `evaluators`, and appends what they made of each image to a file in `folder`.

    Every process of every attempt writes a file of its own, one JSON line per image.
    What an evaluator lists as `bulky` in its entries then stays on the disk alone.
    """

    def __init__(self, evaluators: Sequence[Any], folder: Path | None, restores: bool) -> None:
        """`restores` is true in the one process that takes over the earlier attempts' images."""
        self.evaluators, self.folder, self.restores = evaluators, folder, restores
        self.earlier: dict[int, list[Record]] = {}
        self._file = folder and folder / f"{uuid.uuid4().hex}.jsonl"
        for path in sorted(folder.glob("*.jsonl")) if folder else []:
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # cut off, so that image is run again
                        position, entries = json.loads(line)
                        self.earlier[position] = entries
                        self._let_go(entries, path, file.tell() - len(line))

    def _let_go(self, entries: list[Record], path: Path, offset: int) -> None:
        for index, (evaluator, entry) in enumerate(zip(self.evaluators, entries, strict=True)):
            for key in getattr(evaluator, "bulky", ()):
                if key in entry:
                    entry[key] = _Stored(path, offset, index, key)

    def reset(self) -> None:
        for index, evaluator in enumerate(self.evaluators):
            evaluator.reset()
            if self.restores:
                evaluator._predictions += [entries[index] for entries in self.earlier.values()]

    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            for evaluator in self.evaluators:
                evaluator.process([item], [output])
            if self._file:
                entries = [evaluator._predictions[-1] for evaluator in self.evaluators]
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("ab") as file:
                    offset = file.tell()
                    file.write(json.dumps([item["position"], entries]).encode() + b"\n")
                if comm.get_local_size() == comm.get_world_size():  # machines may share no disk
                    self._let_go(entries, self._file, offset)

    def evaluate(self) -> dict[str, Any]:
        return {k: v for evaluator in self.evaluators for k, v in evaluator.evaluate().items()}

    def discard(self) -> None:
        if self.folder and self.folder.exists():
            shutil.rmtree(self.folder)
