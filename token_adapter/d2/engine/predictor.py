"""From a photo to named results, in one call."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray

from token_adapter.d2.config.overrides import pair_up, with_overrides
from token_adapter.d2.engine.loop import InferenceLoop, Input, batch_size, predictions
from token_adapter.d2.engine.prediction import Prediction
from token_adapter.d2.engine.prompts import (
    EmbeddingCache,
    checked_boxes,
    prompted_input,
    require_prompted,
)
from token_adapter.d2.modeling.build import load_model
from token_adapter.d2.modeling.config import load_config
from token_adapter.d2.modeling.meta_arch import predicted_tasks
from token_adapter.errors import InputError
from token_adapter.io.photos import as_pixels

UNNAMED = {"id": 1, "name": "object", "isthing": 1}  # the class of a caller's box


class Predictor:
    """Runs a config, a model folder or an ONNX file, with `KEY, value, ...` overrides.

    Threads may share one.
    """

    def __init__(self, config: str | Path | CfgNode, overrides: Sequence[Any] = ()) -> None:
        if isinstance(config, CfgNode):
            self.cfg = with_overrides(config, pair_up(overrides))
        else:
            self.cfg = load_config(config, overrides)
        self.model = load_model(self.cfg)
        self.classes, self.class_names = self.model.classes.categories, self.model.classes.names
        self.tasks = predicted_tasks(self.cfg)
        self.loop, self._embeddings = InferenceLoop(batch_size(self.cfg)), EmbeddingCache()

    def __call__(self, photo: Any, threshold: float | None = None, boxes: Any = None) -> Any:
        """Take a path, a file's bytes, a PIL image, an RGB array (H, W, 3) or a tensor (3, H, W).

        Returns its `Prediction`, with the instances that score at least `threshold`. A list or a
        batch of photos gives a list.

        SAM takes `boxes`, [[x0, y0, x1, y1], ...] in pixels, or one such list per photo. Each box
        then gives one instance, in their order.
        """
        is_many = isinstance(photo, list | tuple) or getattr(photo, "ndim", 0) == 4
        photos = list(photo) if is_many else [photo]
        pixels, names = list(map(as_pixels, photos)), list(map(_name_of, photos))
        if boxes is None:
            items: Iterable[Input] = map(self.model.prepare, pixels)
            launch, classes = predictions(self.checked_threshold(threshold)), self.classes
        elif threshold is None:
            items = self._prompted_inputs(pixels, names, boxes if is_many else [boxes])
            launch, classes = self._embeddings.launch, [dict(UNNAMED)]
        else:
            raise InputError("every one of the boxes gets its mask: leave the threshold out")
        named = (item | {"file_name": name} for item, name in zip(items, names, strict=True))
        results = zip(self.loop.results(self.model, named, launch), pixels, names, strict=True)
        outputs = [Prediction(*parts, classes) for parts in results]
        for output in outputs:
            if boxes is None and (instances := output.get("instances")) is not None:
                output["instances"] = instances[
                    instances.scores.argsort(descending=True, stable=True)
                ]
        return outputs if is_many else outputs[0]

    def checked_threshold(self, threshold: float | None) -> float:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"the threshold must be from 0 to 1, got {threshold}")
        return self.model.usual_threshold if threshold is None else threshold

    def _prompted_inputs(
        self, photos: list[NDArray[np.uint8]], names: list[str], boxes: Any
    ) -> Iterator[Input]:
        require_prompted(self.cfg)
        if not hasattr(boxes, "__len__") or len(boxes) != len(photos):
            raise InputError(f"{len(photos)} photos need as many lists of boxes")
        corners = list(map(checked_boxes, boxes, photos, names))
        for photo, rows in zip(photos, corners, strict=True):
            yield prompted_input(self.model, photo, rows, [0] * len(rows))


def _name_of(photo: Any) -> str:
    return os.fspath(photo) if isinstance(photo, str | os.PathLike) else "the photo"
