"""Training a head on stored features, so that a frozen backbone sees each image only once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.utils import comm

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.engine.training.mapper import TrainingMapper
from token_adapter.d2.engine.training.records import build_sampler
from token_adapter.io.digest import file_digest
from token_adapter.io.progress import progress
from token_adapter.io.resume import resume_key
from token_adapter.io.writing import replacing
from token_adapter.patch.apply import applied_to, apply_setting
from token_adapter.patch.copies import twin

BACKBONE_BATCH = 8


def cached_batches(cfg: CfgNode, records: list[Record], model: Any) -> Iterator[list[Record]]:
    """Yield batches without end. Images are resized as for testing and not augmented."""
    mapper = TrainingMapper(cfg, detection_utils.build_augmentation(cfg, is_train=False))
    folder = Path(cfg.OUTPUT_DIR, "features", _features_key(cfg, records, model))

    def batches(indices: Iterable[int], size: int) -> Iterator[list[Record]]:
        """Group images of one padded shape, since features cannot be padded afterwards."""
        waiting = defaultdict(list)
        for index in indices:
            item = mapper(records[index]) | {"file": folder / f"{index}.safetensors"}
            waiting[shape := model.padded_size(item)].append(item)
            if len(waiting[shape]) == size:
                yield waiting.pop(shape)
        yield from waiting.values()

    shard = range(comm.get_rank(), len(records), comm.get_world_size())
    missing = [index for index in shard if not (folder / f"{index}.safetensors").exists()]
    indices = progress(missing, "caching features", unit="image", leave=False)
    _store_features(model, cfg.MODEL.PRECISION, batches(indices, BACKBONE_BATCH))
    comm.synchronize()
    batch_size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
    for batch in batches(build_sampler(cfg, records), batch_size):
        yield [item | {"features": safetensors.torch.load_file(item["file"])} for item in batch]


@torch.no_grad()
def _store_features(model: Any, precision: str, batches: Iterable[list[Record]]) -> None:
    setting, calibration = applied_to(model)  # which trains in float32
    setting = replace(setting, precision=precision)
    backbone: Any = apply_setting(twin(model, True), setting, calibration).backbone
    for batch in batches:
        maps = backbone(model.preprocess(batch).tensor)
        for row, item in enumerate(batch):
            stored = {name: maps[name][row].permute(1, 2, 0).half().contiguous() for name in maps}
            with replacing(item["file"]) as scratch:
                safetensors.torch.save_file(stored, scratch)


def _features_key(cfg: CfgNode, records: list[Record], model: Any) -> str:
    """Hash everything that the features depend on."""
    keys = "TOKEN_ADAPTER", "CALIBRATION", "PRECISION", "PIXEL_MEAN", "PIXEL_STD", "SWIN", "RESNETS"
    return resume_key(
        model.backbone,
        None,
        [file_digest(record["file_name"]) for record in records],
        [cfg.MODEL[key] for key in keys],
        [cfg.INPUT[key] for key in ("FORMAT", "MIN_SIZE_TEST", "MAX_SIZE_TEST")],
        model.size_divisibility,
    )
