"""One trial of configs, and of other people's code, for `compare`, `demo` and `reproduce`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

from detectron2.config import CfgNode
from PIL import Image

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import plain_name
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.evaluation.scores import agreement, changes_metric, task_metrics
from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.modeling.hook import config_calibration, with_setting, without_reduction
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.d2.modeling.result import Result
from token_adapter.d2.study.ablation import protocol, published_gflops, setting_columns
from token_adapter.d2.study.examples import Example, Examples, config_variants, features_of
from token_adapter.d2.study.worst import MOST_ROWS, worst_sheet
from token_adapter.errors import InputError, SkippedFiles
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.measure.environment import describe_environment
from token_adapter.metrics.features import FEATURE_ERROR, feature_error
from token_adapter.metrics.metric import Metric, mean_of
from token_adapter.ops.graphs import use_graphs
from token_adapter.ops.windows import Size
from token_adapter.patch.apply import check_calibration
from token_adapter.setting import UNREDUCED, Setting
from token_adapter.study.controls import PILOT_PASSES, control_of, equal_time_scales
from token_adapter.study.trial import Candidate, Measurement, Trial
from token_adapter.study.variants import Variants

logger = logging.getLogger(__name__)

AGREEMENT = "agreement"


class Comparison:
    """The config's unreduced model, and then whatever is added. A bad config stops it there."""

    def __init__(
        self, cfg: CfgNode, whole_model: bool = True, skipped: SkippedFiles | None = None
    ) -> None:
        self.skipped = skipped or SkippedFiles()
        self.cfg, self.whole_model = without_reduction(cfg), whole_model
        self.base = Setting.from_config(self.cfg)
        self.candidates: list[Candidate] = []
        self._variants: dict[str, Variants] = {}
        self._added: set[tuple[Setting, str]] = set()
        self.add(self.cfg)
        self.unreduced: MetaArch = self.candidates[0].model

    def variants(self, cfg: CfgNode) -> Variants:
        """Configs that differ only in their setting share one model's weights."""
        plain = with_setting(cfg, Setting())
        plain.MODEL.update(CALIBRATION="", COMPILE=False, CUDA_GRAPHS=False)
        plain.MODEL.update(TOKEN_ADAPTER=self.cfg.MODEL.TOKEN_ADAPTER, TUNED=self.cfg.MODEL.TUNED)
        if (key := plain.dump()) not in self._variants:
            if predicted_tasks(cfg) != predicted_tasks(self.cfg):
                tasks, usual = (" and ".join(predicted_tasks(c)) for c in (cfg, self.cfg))
                raise InputError(f"a setting's model has the task {tasks}, the config has {usual}")
            if self._variants and _plain_names(cfg) != _plain_names(self.cfg):
                raise InputError("a setting has other classes than the config, or another order")
            self._variants[key] = config_variants(plain, self.whole_model)
        return self._variants[key]

    def add(self, cfg: CfgNode, note: str = "") -> None:
        """Add a config, unless it is there already. `note` says what differs beside its setting."""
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
        keys = cfg.MODEL.TOKEN_ADAPTER
        for earlier in self.candidates:
            if earlier.cfg and earlier.name == name:  # they differ in a key such as RP_H
                usual = earlier.cfg.MODEL.TOKEN_ADAPTER
                name += "".join(f"; {key} {keys[key]}" for key in keys if keys[key] != usual[key])
        family = setting.family_beside(base)
        candidate = replace(variants.candidate(setting, model), name=name, cfg=cfg)
        candidate.family = note if note and family == UNREDUCED else family
        if _input_protocol(cfg) != _input_protocol(self.cfg):
            candidate.prepare = partial(_prepared_by, model)
        return candidate

    def add_controls(self, examples: Examples) -> None:
        """Add smaller inputs that take as long, on `examples`, as the peers and the settings do.

        Settings in another precision get none: a control would have to be in that precision too.
        """

        def smaller(share: float) -> CfgNode:  # the model may round it to whole patches
            scale = self.unreduced.scaled(first.item, share * self.base.scale)["scale"]
            return with_overrides(self.cfg, {"INPUT.SCALE_TEST": round(scale, 3)})

        precision = self.base.precision
        rivals = [c for c in self.candidates if not c.cfg or precision == c.cfg.MODEL.PRECISION]
        trial = Trial(skipped=self.skipped)
        batches = (trial.load(examples, batch) for batch in examples.batches(batch_size(self.cfg)))
        pilot = [list(batch.values()) for batch in islice(filter(None, batches), PILOT_PASSES)]
        if not pilot:
            raise InputError("none of the photos can be read")
        first = pilot[0][0]
        for share in equal_time_scales(rivals, lambda s: self._candidate(smaller(s)), pilot):
            self.add(smaller(share))

    def with_labels(
        self, evaluation: Evaluation, log: ResumeLog | None = None, more: Sequence[Metric] = ()
    ) -> list[Measurement]:
        """Score against the dataset. Each row also has the figures that `train_net.py` gives."""
        records = [evaluation.records[index] for index in evaluation.by_image_id()]
        trial = Trial([*evaluation.metrics(), *more], log, self.skipped)
        examples = Examples(self.unreduced, records)
        rows = self._run(trial, examples, evaluation.dataset, lambda e: evaluation.labels(e.record))
        for index, row in enumerate(rows):
            tallies = {n: trial.tallies(str(index), n, trial.images) for n in row.scores}
            rows[index] = row._replace(details={**evaluation.summary(tallies), **row.details})
        return rows

    def without_labels(self, examples: Examples, threshold: float) -> list[Measurement]:
        """Score against the unreduced model."""
        metrics, tasks = [], predicted_tasks(self.cfg)
        if self.whole_model:
            metrics += [*changes_metric(tasks, threshold), *task_metrics(tasks, threshold)]
            metrics.append(mean_of(AGREEMENT, agreement))
        if all(map(has_network, self.candidates)):
            if self.whole_model:
                for candidate in self.candidates:
                    candidate.finish = partial(_with_features, candidate.model)
            metrics.append(feature_error(attrgetter("features")))
        rows = self._run(
            Trial(metrics, skipped=self.skipped), examples, "Scored against the unreduced model"
        )
        if any(math.isnan(change.score) for change in rows[0].scores.values()):
            logger.warning(
                "a score is missing: the unreduced model finds nothing to hold it against"
            )
        return rows

    def worst_sheet(self, metric: str, threshold: float) -> Image.Image:
        """Show each setting's worst photo, and with few settings their next ones too."""
        unreduced, *others = self.candidates
        images, count = self._trial.images, max(1, MOST_ROWS // len(others))
        picks = [
            (candidate, self._examples[image])
            for index, candidate in enumerate(others, start=1)
            for image in self._trial.worst_images(str(index), "0", metric, images)[:count]
        ]
        return worst_sheet(unreduced, picks, threshold)

    def with_gflops(
        self, rows: Sequence[Measurement], size: Size | None = None
    ) -> list[Measurement]:
        counted = []
        for row, candidate in zip(rows, self.candidates, strict=True):
            if has_network(candidate):
                gflops = published_gflops(candidate.cfg, candidate.model, size)
                columns = {"GFLOPs": gflops, "GFLOPs of": protocol(candidate.cfg, size)}
                row = row._replace(columns={**row.columns, **columns})
            counted.append(row)
        return counted

    def _run(
        self,
        trial: Trial,
        examples: Examples,
        dataset: str,
        label: Callable[[Example], Any] | None = None,
    ) -> list[Measurement]:
        self._trial, self._examples = trial, examples
        shown = progress(examples.batches(batch_size(self.cfg)), unit="batch", leave=False)
        batches = (trial.load(examples, batch) for batch in shown)
        rows = trial.run_batches(self.candidates, batches, label)
        shared = {
            "im/s of": "the model" if self.whole_model else "the backbone",
            "dataset": dataset,
            "hardware": describe_environment(self.cfg.MODEL.DEVICE)["hardware"],
        }
        for index, (row, candidate) in enumerate(zip(rows, self.candidates, strict=True)):
            columns = setting_columns(candidate.cfg, candidate.model) | shared
            row = row._replace(columns=columns, details=_details(row, candidate.cfg))
            if (control := control_of(index, rows)) is not None:
                lead = trial.changes(str(index), str(control), trial.images)
                row = row._replace(control=rows[control].name, over_control=lead)
            rows[index] = row
        return rows


def has_network(candidate: Candidate) -> bool:
    """A peer or an ONNX file only predicts."""
    return candidate.model is not None and not candidate.model.is_sealed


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


def _with_features(model: MetaArch, example: Example, result: Result) -> Result:
    return result._replace(features=features_of(model, example.item))
