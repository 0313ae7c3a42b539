"""A ready ONNX file as a Detectron2 meta-architecture, in onnxruntime on the CPU."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from token_adapter.d2.config.overrides import require_choice
from token_adapter.d2.export.tracing import open_session
from token_adapter.d2.modeling.classes import configured_classes
from token_adapter.d2.modeling.meta_arch import Found, MetaArch
from token_adapter.errors import InputError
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
        self.is_thing = [bool(category["isthing"]) for category in configured_classes(cfg)]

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
        results = []
        for item in batched_inputs:
            instances, panoptic, labels = self.find(item, 0.0)
            parts = {"instances": next(iter(instances or ()), None), "panoptic_seg": panoptic}
            results.append({k: v for k, v in (parts | {"labels": labels}).items() if v is not None})
        return results

    def find(self, item: dict[str, Any], threshold: float) -> Found:
        size = self.output_size(item)
        if size != item["image"].shape[1:]:
            raise InputError("an ONNX file gives its results at the photo's own size")
        raw = self.backbone(item["image"].permute(1, 2, 0).contiguous(), threshold)
        instances = panoptic = None
        if "scores" in raw:
            fields = {"scores": raw["scores"], "pred_classes": raw["classes"]}
            fields |= {"pred_masks": raw["masks"]} if "masks" in raw else {}
            instances = [Instances(size, pred_boxes=Boxes(raw["boxes"]), **fields)]
        if "segment_ids" in raw:
            classes = enumerate(raw["segment_classes"].tolist(), start=1)
            segments = [
                {"id": n, "isthing": self.is_thing[c], "category_id": c} for n, c in classes
            ]
            panoptic = raw["segment_ids"], segments
        return Found(instances, panoptic, raw.get("labels"))
