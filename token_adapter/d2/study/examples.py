"""What `compare` and `tune` share: a config's model, and the images that it is tried on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray
from PIL import Image

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import read_record_photo
from token_adapter.d2.engine.evaluation import by_shape
from token_adapter.d2.engine.importance import importance_maps
from token_adapter.d2.engine.loop import InferenceLoop, Outcome, batch_size, predictions
from token_adapter.d2.evaluation.drawing import draw
from token_adapter.d2.evaluation.evaluator import Evaluator
from token_adapter.d2.evaluation.scores import changes_metric, headline, task_metrics
from token_adapter.d2.modeling.build import configure_torch, load_model_or_backbone
from token_adapter.d2.modeling.hook import without_reduction
from token_adapter.d2.modeling.meta_arch import MetaArch, architecture, predicted_tasks
from token_adapter.d2.modeling.result import Pending, Result, totals
from token_adapter.errors import Failure, InputError, SkippedFiles
from token_adapter.io.photos import readable_photos
from token_adapter.io.resume import ResumeLog, resume_key
from token_adapter.io.sheets import contact_sheet
from token_adapter.measure.environment import describe_environment
from token_adapter.metrics.features import Features, feature_error
from token_adapter.ops.graphs import use_graphs
from token_adapter.ops.versions import trust_versions
from token_adapter.setting import UNREDUCED
from token_adapter.study.trial import Candidate
from token_adapter.study.variants import Variants

KEPT_EXAMPLES = 32  # as many as a search screens on
PANEL_SIDE, WORST_ROWS = 480, 8
FEATURE_METRIC = feature_error(attrgetter("features"))


class Example(NamedTuple):
    photo: NDArray[np.uint8]  # RGB, (H, W, 3)
    item: Record  # the model's input
    record: Record  # of a dataset, or only the photo's `file_name`


class Examples(Sequence[Example]):
    """Makes each example, at the model's usual size, when it is asked for. Keeps the latest few."""

    def __init__(self, model: MetaArch, records: Sequence[Record], is_dataset: bool) -> None:
        self.prepare, self.records = model.prepare.at_scale(1.0), records
        # Without labels, results are compared at the input's size, however large the photo is.
        self.is_dataset, self.keeps_size = is_dataset, is_dataset
        self._get = lru_cache(KEPT_EXAMPLES)(lambda index: self._make(records[index]))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self._get(index)

    def _make(self, record: Record) -> Example:
        photo = read_record_photo(record)
        item = self.prepare.of_dataset(photo, record) if self.is_dataset else self.prepare(photo)
        if not self.keeps_size:
            item["height"], item["width"] = item["image"].shape[1:]
        return Example(photo, {"file_name": record["file_name"], **item}, record)


class Study:
    """A config on `photos` or, without any, on its test set. Its model loads at the first use.

    Without `whole_model`, only the backbone runs. `metric` names the score that decides.
    """

    def __init__(
        self,
        cfg: CfgNode,
        photos: Sequence[Path] = (),
        limit: int | None = None,
        whole_model: bool = True,
        threshold: float | None = None,
        metric: str | None = None,
    ) -> None:
        if not photos and not (whole_model and cfg.DATASETS.TEST):
            raise InputError("name photos: scoring a dataset needs a whole model and DATASETS.TEST")
        self.cfg, self.whole_model = without_reduction(cfg), whole_model
        self.skipped, tasks = SkippedFiles(), predicted_tasks(cfg) if whole_model else []
        kind = architecture(cfg)
        usual_threshold = cfg.MODEL.ONNX.THRESHOLD if kind.is_sealed else kind.usual_threshold
        self.threshold: float = usual_threshold if threshold is None else threshold
        if photos:
            self.evaluator, self.label, self.scored_against = None, None, "the unreduced model"
            paths = readable_photos(photos, limit, self.skipped)
            self.records: list[Record] = [{"file_name": str(path)} for path in paths]
            self.metrics = task_metrics(tasks, self.threshold) or [FEATURE_METRIC]
        else:
            limited = with_overrides(cfg, {"TEST.MAX_IMAGES": limit or cfg.TEST.MAX_IMAGES})
            self.evaluator = evaluator = Evaluator(limited, cfg.DATASETS.TEST[0])
            self.label = lambda example: evaluator.labels(example.record)
            self.scored_against = "the labels"
            self.records = [evaluator.records[index] for index in evaluator.by_image_id()]
            self.metrics = evaluator.metrics(self.threshold)
        self.metric = headline(self.metrics, metric)
        self.changes = changes_metric(tasks, self.threshold)
        self.environment = describe_environment(cfg.MODEL.DEVICE)

    @cached_property
    def variants(self) -> Variants:
        return config_variants(self.cfg, self.whole_model, self.skipped)

    @property
    def model(self) -> Any:
        return self.variants.model

    @cached_property
    def examples(self) -> Examples:
        return Examples(self.model, self.records, self.evaluator is not None)

    def batches(self) -> list[list[int]]:
        """Return the examples that take a turn together, which are alike in shape."""
        size = batch_size(self.cfg) if self.model.runs_batches else 1
        order = by_shape(self.records) if size > 1 else list(range(len(self.records)))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def resume_log(self, path: Path, *facts: Any) -> ResumeLog:
        """Its passes have times, so they also depend on the device and the batch."""
        device = self.environment["hardware"], batch_size(self.cfg)
        data = self.records, self.evaluator and self.evaluator.classes, self.whole_model
        key = resume_key(self.model, self.cfg, data, device, self.threshold, *facts)
        return ResumeLog(path, key)

    def panel(self, candidate: Candidate, example: Example) -> Image.Image:
        """Run `candidate`, and draw its objects from the threshold on."""
        result, _ = candidate.timed(example)
        if isinstance(result, Failure):
            raise result.error
        if result.objects:
            result = result._replace(objects=result.objects.above(self.threshold))
        size = example.item["width"], example.item["height"]
        photo = np.asarray(Image.fromarray(example.photo).resize(size))
        return draw(result, photo, self.model.classes.categories, PANEL_SIDE)

    def worst_sheet(self, picks: Sequence[tuple[Candidate, int]]) -> Image.Image:
        """Show each candidate's result on its image, beside the unreduced model's."""
        unreduced, rows = self.variants.candidate(self.variants.base, self.model), []
        for candidate, image in picks:
            example = self.examples[image]
            title = f"{Path(example.record['file_name']).name}: {UNREDUCED}"
            pair = {title: unreduced, candidate.name: candidate}
            rows.append({name: self.panel(shown, example) for name, shown in pair.items()})
        return contact_sheet(rows)


def config_variants(
    cfg: CfgNode, whole_model: bool = True, skipped: SkippedFiles | None = None
) -> Variants:
    """Load the config's unreduced model. Its variants take an `Example`, and give its outcome.

    Without `whole_model`, only the backbone runs. A search builds no graphs: each candidate would.
    A photo that fails in a calibration goes to `skipped`.
    """
    if whole_model and not cfg.MODEL.WEIGHTS:
        raise InputError("a setting's config names no MODEL.WEIGHTS")
    graphs = cfg.MODEL.COMPILE, cfg.MODEL.CUDA_GRAPHS
    plain = with_overrides(cfg, {"MODEL.COMPILE": False, "MODEL.CUDA_GRAPHS": False})
    plain.MODEL.CALIBRATION = ""
    with configure_torch(cfg):  # which then leaves the other configs of a study alone
        base = load_model_or_backbone(without_reduction(plain))
    trust_versions(base)
    loop = InferenceLoop(batch_size(cfg))
    launch = predictions() if whole_model else _launch_features

    def at_test_scale(example: Example) -> Record:
        return base.prepare.at_test_scale(example.item)

    def call_batch(model: MetaArch, examples: list[Example]) -> list[Outcome]:
        with configure_torch(cfg):
            inputs = (model.prepare.at_test_scale(example.item) for example in examples)
            return [outcome for _, outcome in loop.run(model, inputs, dict, launch)]

    return Variants(
        base,
        lambda model, example: call_batch(model, [example])[0],
        resize=lambda example, scale: example._replace(item=base.scaled(example.item, scale)),
        importance=(lambda model, item: model.importance(item)) if cfg.MODEL.WEIGHTS else None,
        build_graphs=lambda model: use_graphs(model, *graphs),
        call_batch=call_batch,
        run_each=partial(importance_maps, load=at_test_scale, skipped=skipped or SkippedFiles()),
    )


def with_features(model: MetaArch, example: Example, result: Result) -> Result:
    (of_backbone,) = InferenceLoop(1).results(model, [example.item], _launch_features)
    return result._replace(features=of_backbone.features)


def _launch_features(model: MetaArch, batch: list[Record]) -> list[Pending]:
    """The features stay on the device."""
    images, pendings = model.preprocess(batch).tensor, []
    maps = model.feature_maps(images)
    for index, (item, total) in enumerate(zip(batch, totals(maps), strict=True)):
        height, width = (item["image"].shape[axis] / images.shape[axis] for axis in (-2, -1))
        result = Result(features=Features([part[index, None] for part in maps], (height, width)))
        pendings.append(Pending.ready(result, total))
    return pendings
