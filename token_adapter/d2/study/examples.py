"""The inputs of a study: photos, or a dataset's images with their labels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.data.datasets import read_record_photo
from token_adapter.d2.engine.evaluation import Evaluation, by_shape
from token_adapter.d2.engine.loop import InferenceLoop, Outcome, batch_size, predictions
from token_adapter.d2.evaluation.scores import task_metrics
from token_adapter.d2.modeling.build import configure_torch, load_model_or_backbone
from token_adapter.d2.modeling.hook import without_reduction
from token_adapter.d2.modeling.meta_arch import MetaArch, predicted_tasks
from token_adapter.d2.modeling.result import Pending, Result, totals
from token_adapter.errors import InputError, SkippedFiles
from token_adapter.io.photos import read_photo, readable_photos
from token_adapter.metrics.features import Features, feature_error
from token_adapter.metrics.metric import Metric
from token_adapter.ops.graphs import use_graphs
from token_adapter.ops.versions import trust_versions
from token_adapter.ops.windows import Size
from token_adapter.study.variants import Variants

KEPT_EXAMPLES = 32  # as many as a search screens on


class Example(NamedTuple):
    photo: NDArray[np.uint8]  # RGB, (H, W, 3)
    item: Record  # the model's input
    record: Record  # of a dataset, or only the photo's `file_name`


class Examples(Sequence[Example]):
    """Makes each example, at the model's usual size, when it is asked for. Keeps the latest few."""

    def __init__(self, model: MetaArch, records: Sequence[Record]) -> None:
        self.model = model
        self.prepare, self.records = model.prepare.at_scale(1.0), records
        self._get = lru_cache(KEPT_EXAMPLES)(lambda index: self._make(records[index]))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self._get(index)

    def batches(self, size: int) -> list[list[int]]:
        """Return the indices that take a turn together: `size` at most, and alike in shape."""
        size = size if self.model.runs_batches else 1
        order = by_shape(self.records) if size > 1 else list(range(len(self)))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def _make(self, record: Record) -> Example:
        photo = read_record_photo(record)
        return Example(photo, self.prepare.of_dataset(photo, record), record)


class Photos(Examples):
    """`size` is the height and width to stretch a landscape to. A portrait gets them swapped."""

    def __init__(
        self, model: MetaArch, paths: Sequence[Path], size: Size | None, keeps_size: bool = False
    ) -> None:
        super().__init__(model, [{"file_name": str(path)} for path in paths])
        self.size, self.keeps_size = size, keeps_size

    def _make(self, record: Record) -> Example:
        photo = read_photo(record["file_name"])
        item = self.prepare(photo)
        if self.size:
            size = self.size if photo.shape[0] > photo.shape[1] else self.size[::-1]
            pixels = np.array(Image.fromarray(photo).resize(size, Image.Resampling.BILINEAR))
            pixels = pixels[..., ::-1].copy() if self.prepare.reads_bgr else pixels
            item["image"] = torch.from_numpy(pixels).permute(2, 0, 1)
            item.pop("original", None)
        # Predictions are compared at the input's size, however large the photo is. An ONNX
        # file cannot do that.
        height, width = photo.shape[:2] if self.keeps_size else item["image"].shape[1:]
        return Example(photo, record | item | {"height": height, "width": width}, record)


class StudyData:
    """The photos that a command names or, without any, its test set. No model is loaded yet."""

    def __init__(
        self, cfg: CfgNode, named: Sequence[Path], limit: int | None, whole_model: bool
    ) -> None:
        if not named and not (whole_model and cfg.DATASETS.TEST):
            raise InputError("name photos: scoring a dataset needs a whole model and DATASETS.TEST")
        self.tasks, self.skipped = predicted_tasks(cfg) if whole_model else [], SkippedFiles()
        self.paths = readable_photos(named, limit, self.skipped)
        self.scored_against = "the unreduced model" if named else "the labels"
        limited = with_overrides(cfg, {"TEST.MAX_IMAGES": limit or cfg.TEST.MAX_IMAGES})
        self.evaluation = None if named else Evaluation(limited, cfg.DATASETS.TEST[0])

    def metrics(self, threshold: float = 0.0) -> list[Metric]:
        if self.evaluation:
            return self.evaluation.metrics(threshold)
        return task_metrics(self.tasks, threshold) or [feature_error(attrgetter("features"))]

    def examples(self, model: MetaArch, size: Size | None, keeps_size: bool = False) -> Examples:
        if self.evaluation:
            return Examples(model, self.evaluation.records)
        return Photos(model, self.paths, size, keeps_size)


def config_variants(cfg: CfgNode, whole_model: bool = True) -> Variants:
    """Load the config's unreduced model. Its variants take an `Example`, and give its outcome.

    Without `whole_model`, only the backbone runs. A search builds no graphs: each candidate would.
    """
    if whole_model and not cfg.MODEL.WEIGHTS:
        raise InputError("a setting's config names no MODEL.WEIGHTS")
    graphs = cfg.MODEL.COMPILE, cfg.MODEL.CUDA_GRAPHS
    plain = with_overrides(cfg, {"MODEL.COMPILE": False, "MODEL.CUDA_GRAPHS": False})
    plain.MODEL.CALIBRATION = ""
    with configure_torch(cfg):  # which then leaves the other configs of a study alone
        base = load_model_or_backbone(without_reduction(plain))
    trust_versions(base)

    loop, launch = (
        InferenceLoop(batch_size(cfg)),
        predictions() if whole_model else _launch_features,
    )

    def call_batch(model: MetaArch, examples: list[Example]) -> list[Outcome]:
        with configure_torch(cfg):
            inputs = (model.prepare.at_test_scale(example.item) for example in examples)
            return [outcome for _, outcome in loop.run(model, inputs, dict, launch)]

    return Variants(
        base,
        lambda model, example: call_batch(model, [example])[0],
        resize=lambda example, scale: example._replace(item=base.scaled(example.item, scale)),
        importance=_importance if cfg.MODEL.WEIGHTS else None,
        build_graphs=lambda model: use_graphs(model, *graphs),
        call_batch=call_batch,
    )


def _importance(model: MetaArch, example: Example) -> Tensor:
    return model.importance(model.prepare.at_test_scale(example.item))


def features_of(model: MetaArch, item: Record) -> Any:
    return InferenceLoop(1).results(model, [item], _launch_features)[0].features


def _launch_features(model: MetaArch, batch: list[Record]) -> list[Pending]:
    """The features stay on the device."""
    images, pendings = model.preprocess(batch).tensor, []
    maps = model.feature_maps(images)
    for index, (item, total) in enumerate(zip(batch, totals(maps), strict=True)):
        height, width = (item["image"].shape[axis] / images.shape[axis] for axis in (-2, -1))
        result = Result(features=Features([part[index, None] for part in maps], (height, width)))
        pendings.append(Pending.ready(result, total))
    return pendings
