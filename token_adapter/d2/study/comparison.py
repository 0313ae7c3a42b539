"""One trial of configs, and of other people's code, for `compare`, `demo` and `reproduce`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from PIL import Image

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.classes import class_names
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.engine.loop import batch_size
from token_adapter.d2.evaluation.annotations import Annotations, annotations_of
from token_adapter.d2.evaluation.scores import SCORES, agreement, changes_metric, task_metrics
from token_adapter.d2.modeling.classes import plain_name
from token_adapter.d2.modeling.hook import config_calibration, with_setting, without_reduction
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.d2.study.examples import Example, Examples, config_variants, features_of
from token_adapter.d2.study.grids import Contender
from token_adapter.d2.study.worst import MOST_ROWS, worst_sheet
from token_adapter.errors import InputError
from token_adapter.io.progress import progress
from token_adapter.io.resume import ResumeLog
from token_adapter.measure.flops import count_gflops
from token_adapter.metrics.features import FEATURE_ERROR, Moments, feature_error
from token_adapter.metrics.intervals import Change
from token_adapter.metrics.metric import Metric, mean_of
from token_adapter.ops.graphs import use_graphs
from token_adapter.patch.apply import check_calibration
from token_adapter.setting import SMALLER_INPUT, UNREDUCED, Setting
from token_adapter.study.controls import PILOT_PASSES, control_of, equal_time_scales
from token_adapter.study.reports import as_json, changes_as_json, objects_as_json
from token_adapter.study.trial import Entrant, Result, Trial
from token_adapter.study.variants import Variants

logger = logging.getLogger(__name__)

# Takes an input and returns Detectron2's output. All of it is timed.
Peer = Callable[[Record], Record]
AGREEMENT = "agreement"


class Row(NamedTuple):
    result: Result
    cfg: CfgNode | None  # None for a peer
    details: Record  # all the figures of its scores, as in `results.json`
    gflops: float | None = None
    control: str | None = None  # the smaller input that took about as long
    over_control: Mapping[str, Change] = {}

    def as_json(self, names: Sequence[str] = ()) -> Record:
        """`names` are the classes', for a row with objects."""
        cfg, scores = self.cfg, self.result.scores
        return {
            **self.details,
            **as_json(self.result),
            **objects_as_json(self.result.objects, names),
            **{n.replace(" ", "_"): scores[n].score for n in scores if n not in SCORES},
            "TOKEN_ADAPTER": cfg and dict(cfg.MODEL.TOKEN_ADAPTER),
            "input_scale": cfg and cfg.INPUT.SCALE_TEST,
            "zoom": cfg and cfg.INPUT.ZOOM,
            "precision": cfg and cfg.MODEL.PRECISION,
            "gflops": self.gflops,
            "control": self.control,
            "over_control": changes_as_json(self.over_control),
        }


class Member(NamedTuple):
    """One row's entrant. A peer has no config or model of ours."""

    entrant: Entrant
    cfg: CfgNode | None = None
    model: Any = None

    @property
    def is_open(self) -> bool:
        """Whether its network can be looked into. A peer or an ONNX file only predicts."""
        return self.model is not None and not self.model.is_sealed


class Comparison:
    """The config's unreduced model, and then whatever is added. A bad config stops it there."""

    def __init__(self, cfg: CfgNode, whole_model: bool = True) -> None:
        self.cfg, self.whole_model = without_reduction(cfg), whole_model
        self.base = Setting.from_config(self.cfg)
        self.members: list[Member] = []
        self._variants: dict[str, Variants] = {}
        self._added: set[tuple[Setting, str]] = set()
        self.add(Contender(self.cfg))
        self.unreduced: MetaArch = self.members[0].model

    def variants(self, cfg: CfgNode) -> Variants:
        """Configs that differ only in their setting share one model's weights."""
        plain = with_setting(cfg, Setting())
        plain.MODEL.update(CALIBRATION="", COMPILE=False, CUDA_GRAPHS=False)
        plain.MODEL.TOKEN_ADAPTER = self.cfg.MODEL.TOKEN_ADAPTER.clone()
        if (key := plain.dump()) not in self._variants:
            if predicted_tasks(cfg) != predicted_tasks(self.cfg):
                theirs, ours = (" and ".join(predicted_tasks(one)) for one in (cfg, self.cfg))
                raise InputError(f"a setting's model has the task {theirs}, the config has {ours}")
            if self._variants and _plain_names(cfg) != _plain_names(self.cfg):
                raise InputError("a setting has other classes than the config, or another order")
            self._variants[key] = config_variants(plain, self.whole_model)
        return self._variants[key]

    def add(self, contender: Contender) -> None:
        """Add a config, unless it is there already."""
        if (known := (Setting.from_config(contender.cfg), contender.note)) not in self._added:
            self._added.add(known)
            self.members.append(self._member(contender))

    def add_peer(self, name: str, peer: Peer) -> None:
        at_scale = self.members[0].entrant.prepare
        entrant = Entrant(name, peer, lambda example: dict(at_scale(example).item))
        self.members.append(Member(replace(entrant, finish=lambda _, out: annotations_of(out))))

    def _member(self, contender: Contender) -> Member:
        cfg, variants = contender.cfg, self.variants(contender.cfg)
        setting = replace(Setting.from_config(cfg), every_block=variants.base.every_block)
        if setting.precision == "int8" and cfg.MODEL.COMPILE:
            raise InputError("int8 cannot be compiled: set MODEL.COMPILE to False")
        model: Any = variants.model_in(setting, config_calibration(cfg))
        check_calibration(model)
        use_graphs(model, cfg.MODEL.COMPILE, cfg.MODEL.CUDA_GRAPHS)
        entrant = variants.entrant(setting, model)
        base = Setting() if model.is_sealed else replace(self.base, every_block=setting.every_block)
        parts = setting.name_beside(base), contender.note, cfg.MODEL.ONNX.SETTING
        entrant.name = "; ".join(one for one in parts if one not in ("", UNREDUCED)) or UNREDUCED
        entrant.family = setting.family_beside(base)
        for other in [m.cfg for m in self.members if m.cfg and m.entrant.name == entrant.name]:
            own, theirs = cfg.MODEL.TOKEN_ADAPTER, other.MODEL.TOKEN_ADAPTER
            entrant.name += "".join(f"; {key} {own[key]}" for key in own if own[key] != theirs[key])
        if entrant.family == UNREDUCED:
            entrant.family = contender.note or UNREDUCED
        if _protocol(cfg) != _protocol(self.cfg):
            entrant.prepare = partial(_in_own_protocol, model)
        return Member(entrant, cfg, model)

    def add_controls(self, examples: Examples) -> None:
        """Add smaller inputs that take as long, on `examples`, as the peers and the settings do.

        Settings in another precision get none: theirs would have to be in that precision too.
        """

        def smaller(share: float) -> Contender:  # the model may round it to whole patches
            used = self.unreduced.scaled(examples[0].item, share * self.base.scale)["scale"]
            return Contender(with_overrides(self.cfg, {"INPUT.SCALE_TEST": round(used, 3)}))

        precision = self.base.precision
        rivals = [
            m.entrant for m in self.members if not m.cfg or precision == m.cfg.MODEL.PRECISION
        ]
        fullest = sorted(examples.batches(batch_size(self.cfg)), key=len, reverse=True)
        pilot = [[examples[place] for place in batch] for batch in fullest[:PILOT_PASSES]]
        for share in equal_time_scales(rivals, lambda s: self._member(smaller(s)).entrant, pilot):
            self.add(smaller(share))

    def with_labels(
        self, evaluation: Evaluation, log: ResumeLog | None = None, more: Sequence[Metric] = ()
    ) -> list[Row]:
        """Score against the dataset. Each row also has the figures that `train_net.py` gives."""
        records = [evaluation.records[place] for place in evaluation.by_image_id()]
        trial = Trial([*evaluation.metrics(), *more], log)
        examples = Examples(self.unreduced, records)
        rows = self._run(trial, examples, lambda example: evaluation.labels(example.record))
        names, images = trial.metrics.keys() & SCORES.keys(), range(len(records))
        tallies = ({n: trial.tallies(str(at), n, images) for n in names} for at in range(len(rows)))
        return [row._replace(details=evaluation.summary(next(tallies))) for row in rows]

    def without_labels(
        self, examples: Examples, threshold: float, population: Iterable[Example] = ()
    ) -> list[Row]:
        """Score against the unreduced model. Features are standardised over `population`."""
        metrics = changes_metric(predicted_tasks(self.cfg) * self.whole_model, threshold)
        if self.whole_model:
            metrics += task_metrics(predicted_tasks(self.cfg), threshold)
            metrics.append(mean_of(AGREEMENT, agreement))
        if all(member.is_open for member in self.members):
            for member in self.members if self.whole_model else ():
                member.entrant.finish = partial(_with_features, member.model)
            at_scale = self.members[0].entrant.prepare
            with torch.no_grad():
                features = (features_of(self.unreduced, at_scale(one).item) for one in population)
                spread = [Moments.of(one.table()) for one in features]
            metrics.append(feature_error(attrgetter("features"), spread))
        rows = self._run(Trial(metrics), examples)
        if any(math.isnan(change.score) for change in rows[0].result.scores.values()):
            logger.warning(
                "a score is missing: the unreduced model finds nothing to hold it against"
            )
        return rows

    def worst_sheet(self, metric: str, threshold: float) -> Image.Image:
        """Show each setting's worst photo, and with few settings their next ones too."""
        (unreduced, *others), images = (
            (one.entrant for one in self.members),
            range(len(self._examples)),
        )
        picks = [
            (entrant, self._examples[image])
            for place, entrant in enumerate(others, start=1)
            for image in self._trial.worst_images(str(place), "0", metric, images)[
                : max(1, MOST_ROWS // len(others))
            ]
        ]
        return worst_sheet(unreduced, picks, class_names(self.cfg), threshold)

    def with_gflops(self, rows: Sequence[Row], example: Example) -> list[Row]:
        """Add the network's GFLOPs on `example`."""

        def count(member: Member) -> float:
            model, item = member.model, member.entrant.prepare(example).item
            network = model.network() if self.whole_model else model.backbone
            return count_gflops(network, model.preprocess([item]).tensor)

        pairs = zip(rows, self.members, strict=True)
        return [row._replace(gflops=count(one)) if one.is_open else row for row, one in pairs]

    def _run(
        self, trial: Trial, examples: Examples, label: Callable[[Example], Any] | None = None
    ) -> list[Row]:
        self._trial, self._examples = trial, examples
        shown = progress(examples.batches(batch_size(self.cfg)), unit="batch", leave=False)
        batches = ({place: examples[place] for place in batch} for batch in shown)
        results, rows = trial.run_batches([m.entrant for m in self.members], batches, label), []
        controls = [index for index, one in enumerate(results) if one.family == SMALLER_INPUT]
        for index, (result, member) in enumerate(zip(results, self.members, strict=True)):
            rows.append(Row(result, member.cfg, {}))
            if (control := control_of(index, results, controls)) is not None:
                lead = trial.result("", "", str(index), str(control), range(len(examples))).scores
                rows[-1] = rows[-1]._replace(control=results[control].name, over_control=lead)
        return rows


def shown_metrics(result: Result) -> list[str]:
    """Feature error ranks methods wrongly, so it is shown only where there is no task's score."""
    return [name for name in result.scores if name in SCORES] or [FEATURE_ERROR]


def _plain_names(cfg: CfgNode) -> list[str]:
    return [plain_name({"name": name}) for name in class_names(cfg)]


def _protocol(cfg: CfgNode) -> tuple[object, ...]:
    return {**cfg.INPUT, "SCALE_TEST": 1, "ZOOM": False}, cfg.MODEL.META_ARCHITECTURE, cfg.TEST.AUG


def _in_own_protocol(model: MetaArch, example: Example) -> Example:
    """Its prompts, and the size of its result, stay the unreduced model's."""
    kept = {"file_name", "image_id", "height", "width", "prompts"} & example.item.keys()
    item = model.prepare.of_record(example.photo, example.record)
    return example._replace(item=item | {key: example.item[key] for key in kept})


def _with_features(model: MetaArch, example: Example, output: Record) -> Annotations:
    return annotations_of(output)._replace(features=features_of(model, example.item))
