"""One trial of configs, and of other people's code, on a dataset or on photos."""

from __future__ import annotations

import io
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from detectron2.evaluation import DatasetEvaluators

from token_adapter.d2.config.loading import predicted_tasks
from token_adapter.d2.data.coco_format import Record
from token_adapter.d2.evaluation.running import Evaluation
from token_adapter.d2.study.content import SCORES, Content, agreement, content_of, task_metrics
from token_adapter.d2.study.settings import Setting, distinct
from token_adapter.d2.study.sources import Source, labelled_metrics, read_labels
from token_adapter.d2.study.workshop import Workshop, features_of
from token_adapter.errors import InputError
from token_adapter.modeling.meta_arch import MetaArch
from token_adapter.study.controls import control_of, equal_time_scales
from token_adapter.study.feature_error import FEATURE_ERROR, Moments, feature_error
from token_adapter.study.intervals import Change
from token_adapter.study.metrics import Metric, mean_of
from token_adapter.study.plot import SMALLER_INPUT
from token_adapter.study.reports import as_json, changes_as_json
from token_adapter.study.trial import Contest, Entrant, Result

logger = logging.getLogger(__name__)

# Takes an input and returns Detectron2's output. All of it is timed.
Peer = Callable[[Record], Record]

AGREEMENT = "agreement"
ROUNDING = 0.05  # equal scores may rank differently, and labelled areas may not be the masks'


class Row(NamedTuple):
    result: Result
    setting: Setting | None  # None for a peer
    details: Record  # the evaluators' results
    gflops: float | None = None
    control: str | None = None  # the smaller input that took about as long
    over_control: Mapping[str, Change] = {}

    def as_json(self) -> Record:
        own, scores = self.setting, self.result.scores
        return {
            **self.details,
            **as_json(self.result),
            **{n.replace(" ", "_"): scores[n].score for n in scores if n not in SCORES},
            "TOKEN_ADAPTER": own and dict(own.cfg.MODEL.TOKEN_ADAPTER),
            "input_scale": own and own.scale,
            "precision": own and own.cfg.MODEL.PRECISION,
            "gflops": self.gflops,
            "control": self.control,
            "over_control": changes_as_json(self.over_control),
        }


class Comparison:
    """The unreduced model, the settings, the peers, then the controls. A bad one stops it here."""

    def __init__(
        self, workshop: Workshop, settings: Sequence[Setting], peers: Mapping[str, Peer] = {}
    ) -> None:
        self.workshop = workshop
        self.settings: list[Setting | None] = []
        self.entrants: list[Entrant] = []
        self._models: dict[int, MetaArch] = {}
        for setting in distinct([Setting(workshop.cfg), *settings]):
            self._add(setting)
        for name, peer in peers.items():
            self.entrants.append(Entrant(name, peer, lambda source: dict(source.item)))
            self.settings.append(None)

    def _add(self, setting: Setting) -> None:
        model = self._models[len(self.settings)] = self.workshop.model(setting)
        self.entrants.append(self.workshop.entrant(setting, model))
        self.settings.append(setting)

    def add_controls(self, sources: Sequence[Source]) -> None:
        """Add smaller inputs that take as long, on `sources`, as the peers and the settings do.

        Settings in another precision get none: theirs would have to be in that precision too.
        """
        shop = self.workshop

        def smaller(scale: float) -> Setting:  # the model may round it to whole patches
            item = sources[0].item
            used = shop.unreduced.scaled(item, scale)["scale"] / item.get("scale", 1)
            return Setting(shop.cfg, round(used, 3))

        rivals = [
            entrant
            for entrant, own in zip(self.entrants, self.settings, strict=True)
            if own is None or own.cfg.MODEL.PRECISION == shop.cfg.MODEL.PRECISION
        ]
        scales = equal_time_scales(rivals, lambda s: shop.entrant(Setting(shop.cfg, s)), sources)
        names = {entrant.name for entrant in self.entrants}
        for setting in distinct(map(smaller, scales)):
            if setting.name not in names:
                self._add(setting)

    def with_labels(self, evaluation: Evaluation, sources: Iterable[Source]) -> list[Row]:
        """`sources` are made of `evaluation.records`. Each row also has the evaluators' results."""
        evaluators = []
        for entrant, setting in zip(self.entrants, self.settings, strict=True):
            own = Evaluation(setting.cfg if setting else evaluation.cfg, evaluation.dataset)
            if own.classes != evaluation.classes:
                raise InputError(f"{entrant.name} has other classes than the config")
            evaluators.append(DatasetEvaluators(own.evaluators))
            evaluators[-1].reset()
            entrant.finish = partial(_evaluated, evaluators[-1])
        contest = Contest(self.entrants, labelled_metrics(evaluation))
        contest.run(sources, lambda source: read_labels(evaluation, source.record))
        with redirect_stdout(io.StringIO()):
            rows = self._rows(contest, [evaluator.evaluate() for evaluator in evaluators])
        for row in rows:
            check_scores(row.result.scores, row.details)
        return rows

    def without_labels(
        self, sources: Iterable[Source], threshold: float, population: Iterable[Source] = ()
    ) -> list[Row]:
        """Score against the unreduced model. Features are standardised over `population`."""
        shop, metrics = self.workshop, list[Metric]()
        if shop.whole_model:
            metrics += task_metrics(predicted_tasks(shop.cfg), threshold)
            metrics.append(mean_of(AGREEMENT, agreement))
            for index, entrant in enumerate(self.entrants):
                entrant.finish = partial(_with_features, self._models.get(index))
        if None not in self.settings:  # a peer shows only its predictions
            with torch.no_grad():
                tables = (features_of(shop.unreduced, one.item).table() for one in population)
                spread = [Moments.of(table) for table in tables]
            metrics.append(feature_error(attrgetter("features"), spread))
        rows = self._rows(Contest(self.entrants, metrics).run(sources), [{}] * len(self.entrants))
        if any(math.isnan(change.score) for change in rows[0].result.scores.values()):
            logger.warning(
                "a score is missing: the unreduced model finds nothing to hold it against"
            )
        return rows

    def gflops(self, rows: Sequence[Row], source: Source) -> list[Row]:
        """Add the network's GFLOPs on `source`."""
        return [
            row._replace(gflops=self.workshop.gflops(row.setting, self._models[index], source))
            if row.setting
            else row
            for index, row in enumerate(rows)
        ]

    def _rows(self, contest: Contest, details: Sequence[Record]) -> list[Row]:
        results, rows = contest.results(), []
        controls = [index for index, one in enumerate(results) if one.family == SMALLER_INPUT]
        for index, result in enumerate(results):
            row = Row(result, self.settings[index], details[index])
            if (control := control_of(index, results, controls)) is not None:
                changes = contest.changes(index, against=control)
                row = row._replace(control=results[control].name, over_control=changes)
            rows.append(row)
        return rows


def shown_metrics(result: Result) -> list[str]:
    """Feature error ranks methods wrongly, so it is shown only where there is no task's score."""
    return [name for name in result.scores if name in SCORES] or [FEATURE_ERROR]


def check_scores(changes: Mapping[str, Change], results: Record) -> None:
    """The scores that carry intervals must be the evaluators' own."""
    for name, change in changes.items():
        task, key = SCORES[name]
        theirs = results.get(task, {}).get(key)
        if theirs is not None and abs(theirs - change.score) > ROUNDING:
            logger.warning(
                "%s is %.2f by the evaluator, and %.2f by the matches behind its interval",
                *(name, theirs, change.score),
            )


def _evaluated(evaluator: DatasetEvaluators, item: Record, output: Record) -> Content:
    evaluator.process([item], [output])
    return content_of(output)


def _with_features(model: MetaArch | None, item: Record, output: Record) -> Content:
    content = content_of(output)
    return content if model is None else content._replace(features=features_of(model, item))
