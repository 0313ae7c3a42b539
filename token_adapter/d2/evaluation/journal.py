"""A record of each finished image, so that an interrupted evaluation goes on where it stopped."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator

from token_adapter.d2.data.coco_format import Record


class Journal(DatasetEvaluator):
    """Runs `evaluators`, and appends what they made of each image to a file in `folder`.

    Every process of every attempt writes a file of its own, one JSON line per image.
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
                with self._file.open("a", encoding="utf-8") as file:
                    file.write(json.dumps([item["position"], entries]) + "\n")

    def evaluate(self) -> dict[str, Any]:
        return {k: v for evaluator in self.evaluators for k, v in evaluator.evaluate().items()}

    def discard(self) -> None:
        if self.folder and self.folder.exists():
            shutil.rmtree(self.folder)
