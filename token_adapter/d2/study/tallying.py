"""Intervals for evaluations that run one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from detectron2.evaluation import DatasetEvaluator

from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.study.content import content_of
from token_adapter.d2.study.sources import labelled_metrics, read_labels
from token_adapter.study.intervals import Change
from token_adapter.study.metrics import Metric, Tally, tally_from_lists
from token_adapter.study.trial import Scoreboard

TALLIES = "tallies"


class _Tallying(DatasetEvaluator):
    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation, self._metrics = evaluation, labelled_metrics(evaluation)
        self._places = {_key(record): place for place, record in enumerate(evaluation.records)}

    def reset(self) -> None:
        self._predictions: list[Record] = []  # as the journal saves and restores them

    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            place, found = self._places[_key(item)], content_of(output)
            truth = read_labels(self._evaluation, self._evaluation.records[place])
            own = {m.name: [part.tolist() for part in m.match(found, truth)] for m in self._metrics}
            self._predictions.append({"place": place, **own})

    def evaluate(self) -> dict[str, Any]:
        return {TALLIES: sorted(self._predictions, key=lambda entry: entry["place"])}


def with_tallies(evaluation: Evaluation) -> Evaluation:
    """Make its results also hold `TALLIES`: each image's matches, ready for JSON."""
    evaluation.evaluators.append(_Tallying(evaluation))
    return evaluation


def packed(entries: Sequence[Record]) -> dict[str, list[Tally]]:
    """Turn `TALLIES` into tensors, by metric."""
    return {
        name: [tally_from_lists(entry[name]) for entry in entries]
        for name in entries[0].keys() - {"place"}
    }


def paired_changes(
    metrics: Sequence[Metric], tallies: Sequence[dict[str, list[Tally]]]
) -> list[dict[str, Change]]:
    """Hold each evaluation's packed tallies against the first one's."""
    board = Scoreboard(metrics, len(tallies))
    board.tallies = [{metric.name: own[metric.name] for metric in metrics} for own in tallies]
    return [board.changes(index) for index in range(len(tallies))]


def _key(record: Record) -> tuple[str, Any]:
    return record["file_name"], record.get("image_id")
