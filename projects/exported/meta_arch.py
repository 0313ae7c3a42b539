"""A ready ONNX file as a Detectron2 meta-architecture, in onnxruntime on the CPU."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.modeling.classes import model_classes
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.modeling.result import Pending, Result, instances_of, segments_info
from token_adapter.d2.modeling.tracing import open_session
from token_adapter.errors import InputError
from token_adapter.metrics.pq import Segments
from token_adapter.ops.transfer import pack_bits
from token_adapter.setting import Setting


class _Session(nn.Module):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.session = open_session(path)
        self.names = [output.name for output in self.session.get_outputs()]

    def __deepcopy__(self, memo: Any) -> _Session:
        return copy.copy(self)

    def forward(self, photo: Tensor, threshold: float) -> dict[str, Tensor]:
        inputs = {"image": photo.numpy(), "threshold": np.array(threshold, np.float32)}
        # Boxes are evaluated unclipped, as by every other model. `Predictor` clips them itself.
        inputs["margin"] = np.array(np.inf, np.float32)
        outputs = map(torch.from_numpy, self.session.run(None, inputs))
        return dict(zip(self.names, outputs, strict=True))


@META_ARCH_REGISTRY.register()
class TokenAdapterOnnx(MetaArch):
    """The file resizes, so an input is the photo. It is timed as the backbone, and has no head."""

    loads_own_weights = is_sealed = True

    def build(self, cfg: CfgNode) -> None:
        require_choice(cfg, "MODEL.DEVICE", ["cpu"])
        as_exported = cfg.INPUT.MIN_SIZE_TEST == 0 and cfg.INPUT.FORMAT == "RGB"
        if Setting.from_config(cfg) != Setting() or not as_exported or cfg.MODEL.COMPILE:
            raise InputError("an ONNX file's setting and input size are fixed: export it again")
        self.backbone, self.sem_seg_head = _Session(cfg.MODEL.WEIGHTS), nn.Identity()
        self.usual_threshold = cfg.MODEL.ONNX.THRESHOLD
        self.things = model_classes(cfg).things

    @classmethod
    def tasks(cls, cfg: CfgNode) -> list[str]:
        return list(cfg.MODEL.ONNX.TASKS)

    def network(self) -> NoReturn:
        raise InputError("an ONNX file only predicts: this needs the config that it was made from")

    def preprocess(self, batched_inputs: list[dict[str, Any]]) -> NoReturn:
        self.network()

    def feature_maps(self, images: Tensor) -> NoReturn:
        self.network()

    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        outputs = []
        for item in batched_inputs:
            tensors, output = self._predict(item, 0.0), dict[str, Any]()
            if "scores" in tensors:
                output["instances"] = instances_of(tensors, self.output_size(item))
            if segments := _segments(tensors):
                output["panoptic_seg"] = segments.ids, segments_info(segments, self.things)
            if "labels" in tensors:
                output["labels"] = tensors["labels"]
            outputs.append(output)
        return outputs

    def launch(self, batch: list[dict[str, Any]], threshold: float | None) -> list[Pending]:
        (item,) = batch

        def finish(tensors: dict[str, Tensor]) -> Result:
            result = Result.from_tensors(tensors, self.output_size(item)[1])
            return result._replace(segments=_segments(tensors))

        return [Pending(self._predict(item, threshold or 0.0), finish)]

    def _predict(self, item: dict[str, Any], threshold: float) -> dict[str, Tensor]:
        if self.output_size(item) != item["image"].shape[1:]:
            raise InputError("an ONNX file gives its results at the photo's own size")
        tensors = self.backbone(item["image"].permute(1, 2, 0).contiguous(), threshold)
        if "masks" in tensors:
            tensors["masks"] = pack_bits(tensors["masks"])
        return tensors


def _segments(tensors: dict[str, Tensor]) -> Segments | None:
    if "segment_ids" not in tensors:
        return None
    return Segments(tensors["segment_ids"], dict(enumerate(tensors["segment_classes"].tolist(), 1)))
