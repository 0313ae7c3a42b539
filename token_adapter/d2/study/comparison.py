"""One trial of configs, and of other people's code, for `compare`, `demo` and `reproduce`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import plain_name
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.evaluation.scores import agreement
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.modeling.hook import config_calibration, with_setting
from token_adapter.d2.modeling.meta_arch import MetaArch, architecture, predicted_tasks
from token_adapter.d2.modeling.result import Result
from token_adapter.d2.study.ablation import gflops_columns, has_network, setting_columns
from token_adapter.d2.study.examples import (
    FEATURE_METRIC,
    WORST_ROWS,
    Example,
    Study,
    config_variants,
    with_features,
)
from token_adapter.d2.study.grids import stack_depth
from token_adapter.errors import InputError
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.metrics.features import FEATURE_ERROR
from token_adapter.metrics.metric import Metric, mean_of
from token_adapter.ops.graphs import use_graphs
from token_adapter.ops.windows import Size
from token_adapter.patch.apply import check_calibration
from token_adapter.setting import UNREDUCED, Setting
from token_adapter.study.controls import ANCHORS, control_of, equal_time_scales
from token_adapter.study.trial import Candidate, Measurement, Trial
from token_adapter.study.variants import Variants

logger = logging.getLogger(__name__)

AGREEMENT, PILOT_BATCHES = "agreement", 3
WITHOUT_LABELS = "Scored against the unreduced model"


class Comparison:
    """The study's unreduced model, and then whatever is added. A bad config stops it there."""

    def __init__(self, study: Study) -> None:
        self.study, self.cfg, self.base = study, study.cfg, Setting.from_config(study.cfg)
        self.candidates: list[Candidate] = []
        self._variants = {self._model_key(self.cfg): study.variants}
        self._added: set[tuple[Setting, str]] = set()
        self.add(self.cfg)

    def _model_key(self, cfg: CfgNode) -> str:
        plain = with_setting(cfg, Setting())
        plain.MODEL.update(CALIBRATION="", COMPILE=False, CUDA_GRAPHS=False)
        plain.MODEL.update(TOKEN_ADAPTER=None, TUNED=None)
        return plain.dump()

    def variants(self, cfg: CfgNode) -> Variants:
        """Configs that differ only in their setting share one model's weights."""
        if (key := self._model_key(cfg)) not in self._variants:
            if predicted_tasks(cfg) != predicted_tasks(self.cfg):
                tasks, usual = (" and ".join(predicted_tasks(c)) for c in (cfg, self.cfg))
                raise InputError(f"a setting's model has the task {tasks}, the config has {usual}")
            if _plain_names(cfg) != _plain_names(self.cfg):
                raise InputError("a setting has other classes than the config, or another order")
            self._variants[key] = config_variants(cfg, self.study.whole_model)
        return self._variants[key]

    def depth(self, cfg: CfgNode) -> int:
        return stack_depth(cfg, self.variants(cfg).model)

    def add(self, cfg: CfgNode, note: str = "") -> None:
        """Add a config, unless it is there already. `note` says what differs beside its setting."""
        if architecture(cfg).is_sealed:
            if not self.study.whole_model:
                raise InputError("an ONNX file runs whole: leave --scope out")
            self.study.examples.keeps_size = True  # as its results do
        if (identity := (Setting.from_config(cfg), note)) not in self._added:
            self._added.add(identity)
            self.candidates.append(self._candidate(cfg, note))

    def add_peer(self, name: str, peer: Callable[[Record], Record]) -> None:
        """`peer` takes an input and returns Detectron2's output. All of it is timed."""
        at_scale = self.candidates[0].prepare
        candidate = Candidate(name, peer, lambda example: dict(at_scale(example).item))
        candidate.finish = lambda _, output: Result.from_output(output)
        self.candidates.append(candidate)

    def _candidate(self, cfg: CfgNode, note: str = "") -> Candidate:
        variants = self.variants(cfg)
        setting = replace(Setting.from_config(cfg), every_block=variants.base.every_block)
        if setting.precision == "int8" and cfg.MODEL.COMPILE:
            raise InputError("int8 cannot be compiled: set MODEL.COMPILE to False")
        model: Any = variants.model_in(setting, config_calibration(cfg))
        check_calibration(model)
        use_graphs(model, cfg.MODEL.COMPILE, cfg.MODEL.CUDA_GRAPHS)
        base = Setting() if model.is_sealed else replace(self.base, every_block=setting.every_block)
        parts = setting.name_beside(base), note, cfg.MODEL.ONNX.SETTING
        name = "; ".join(part for part in parts if part not in ("", UNREDUCED)) or UNREDUCED
        family = setting.family_beside(base)
        candidate = replace(variants.candidate(setting, model), name=name, cfg=cfg)
        candidate.family = note if note and family == UNREDUCED else family
        if _input_protocol(cfg) != _input_protocol(self.cfg):
            candidate.prepare = partial(_prepared_by, model)
        return candidate

    def add_controls(self) -> None:
        """Add smaller inputs that take as long as the peers and the settings do.

        Settings in another precision get none: a control would have to be in that precision too.
        """
        study, trial = self.study, Trial(skipped=self.study.skipped)
        batches = (trial.load(study.examples, batch) for batch in study.batches())
        if not (pilot := list(islice(filter(None, batches), PILOT_BATCHES))):
            raise InputError("none of the photos can be read")
        item = next(iter(pilot[0].values())).item

        def smaller(share: float) -> CfgNode:  # the model may round it to whole patches
            scale = study.model.scaled(item, share * self.base.scale)["scale"]
            return with_overrides(self.cfg, {"INPUT.SCALE_TEST": round(scale, 3)})

        precision = self.base.precision
        rivals = [c for c in self.candidates if not c.cfg or precision == c.cfg.MODEL.PRECISION]
        anchors = [self._candidate(smaller(share)) for share in ANCHORS]
        for share in equal_time_scales(trial.run_batches([*rivals, *anchors], pilot)):
            self.add(smaller(share))

    def run(
        self, log: ResumeLog | None = None, with_gflops: bool = True, size: Size | None = None
    ) -> list[Measurement]:
        """With labels, each row also has the figures that `train_net.py` gives."""
        study = self.study
        shared = {
            "im/s of": "the model" if study.whole_model else "the backbone",
            "dataset": study.evaluator.dataset if study.evaluator else WITHOUT_LABELS,
            "hardware": study.environment["hardware"],
        }
        # First, so that a model that cannot be counted wastes no run.
        gflops = [
            gflops_columns(c.cfg, c.model, size) if with_gflops else {} for c in self.candidates
        ]
        self._trial = trial = Trial(self._metrics(), log, study.skipped)
        shown = progress(study.batches(), unit="batch", leave=False)
        batches = (trial.load(study.examples, batch) for batch in shown)
        rows = trial.run_batches(self.candidates, batches, study.label)
        if not study.label and any(math.isnan(score) for score, *_ in rows[0].scores.values()):
            logger.warning("a score is missing: the unreduced model finds nothing for it")
        for index, (row, candidate) in enumerate(zip(rows, self.candidates, strict=True)):
            columns = setting_columns(candidate.cfg, candidate.model) | gflops[index] | shared
            details = _details(row, candidate.cfg)
            if study.evaluator:
                tallies = {n: trial.tallies(str(index), n, trial.images) for n in row.scores}
                details |= study.evaluator.summary(tallies)
            if (control := control_of(index, rows)) is not None:
                lead = trial.changes(str(index), str(control), trial.images)
                row = row._replace(control=rows[control].name, over_control=lead)
            rows[index] = row._replace(columns=columns, details=details)
        return rows

    def _metrics(self) -> list[Metric]:
        """Without labels, a whole model's agreement and feature error are measured too."""
        metrics = [*self.study.metrics, *self.study.changes]
        if self.study.whole_model and not self.study.label:
            metrics.append(mean_of(AGREEMENT, agreement))
            if all(has_network(candidate.model) for candidate in self.candidates):
                metrics.append(FEATURE_METRIC)
                for candidate in self.candidates:
                    candidate.finish = partial(with_features, candidate.model)
        return metrics

    def worst_images(self) -> list[tuple[Candidate, int]]:
        """Return each setting's worst image of the run, and with few settings their next ones."""
        trial, metric, (_, *others) = self._trial, self.study.metric.name, self.candidates
        count = max(1, WORST_ROWS // len(others))
        return [
            (candidate, image)
            for index, candidate in enumerate(others, start=1)
            for image in trial.worst_images(str(index), "0", metric, trial.images)[:count]
        ]


def _details(row: Measurement, cfg: CfgNode | None) -> Record:
    diagnostics = [name for name in (AGREEMENT, FEATURE_ERROR) if name in row.scores]
    return {
        **{name.replace(" ", "_"): row.scores[name].score for name in diagnostics},
        "TOKEN_ADAPTER": cfg and dict(cfg.MODEL.TOKEN_ADAPTER),
        "input_scale": cfg and cfg.INPUT.SCALE_TEST,
        "zoom": cfg and cfg.INPUT.ZOOM,
        "precision": cfg and cfg.MODEL.PRECISION,
    }


def _plain_names(cfg: CfgNode) -> list[str]:
    return [plain_name({"name": name}) for name in class_names(cfg)]


def _input_protocol(cfg: CfgNode) -> tuple[object, ...]:
    return {**cfg.INPUT, "SCALE_TEST": 1, "ZOOM": False}, cfg.MODEL.META_ARCHITECTURE, cfg.TEST.AUG


def _prepared_by(model: MetaArch, example: Example) -> Example:
    """Its prompts, and the size of its result, stay the unreduced model's."""
    kept = {"file_name", "image_id", "height", "width", "prompts"} & example.item.keys()
    item = model.prepare.of_record(example.photo, example.record)
    return example._replace(item=item | {key: example.item[key] for key in kept})
