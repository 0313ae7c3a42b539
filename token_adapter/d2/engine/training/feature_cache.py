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


class CachedFeatures:
    """An endless loader. Images are resized as for testing and not augmented."""

    def __init__(self, cfg: CfgNode, records: list[Record], model: Any) -> None:
        self.cfg, self.records, self.model = cfg, records, model
        resize = detection_utils.build_augmentation(cfg, is_train=False)
        self.mapper = TrainingMapper(cfg, resize)

    def __iter__(self) -> Iterator[list[Record]]:
        # This runs at the first step, when the backbone has its weights.
        folder = Path(self.cfg.OUTPUT_DIR, "features", self._digest())
        self._fill(folder)
        batch_size = self.cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        for batch in self._batches(build_sampler(self.cfg, self.records), batch_size):
            for index, item in batch:
                item["features"] = safetensors.torch.load_file(folder / f"{index}.safetensors")
            yield [item for _, item in batch]

    def _fill(self, folder: Path) -> None:
        shard = range(comm.get_rank(), len(self.records), comm.get_world_size())
        wanted = [index for index in shard if not (folder / f"{index}.safetensors").exists()]
        setting, calibration = applied_to(self.model)  # which trains in float32
        setting = replace(setting, precision=self.cfg.MODEL.PRECISION)
        backbone: Any = apply_setting(twin(self.model, True), setting, calibration).backbone
        indices = progress(wanted, "caching features", unit="image", leave=False)
        for batch in self._batches(indices, BACKBONE_BATCH):
            with torch.no_grad():
                features = backbone(self.model.preprocess([item for _, item in batch]).tensor)
            for row, (index, _) in enumerate(batch):
                stored = {
                    name: value[row].permute(1, 2, 0).half().contiguous()
                    for name, value in features.items()
                }
                with replacing(folder / f"{index}.safetensors") as scratch:
                    safetensors.torch.save_file(stored, scratch)
        comm.synchronize()

    def _batches(self, indices: Iterable[int], size: int) -> Iterator[list[tuple[int, Record]]]:
        """Group images of one padded shape, since features cannot be padded afterwards."""
        waiting: dict[tuple[int, ...], list[tuple[int, Record]]] = defaultdict(list)
        for index in indices:
            item = self.mapper(self.records[index])
            shape = tuple(-(-side // self.model.padded_multiple) for side in item["image"].shape)
            waiting[shape].append((int(index), item))
            if len(waiting[shape]) == size:
                yield waiting.pop(shape)
        yield from waiting.values()

    def _digest(self) -> str:
        """Hash everything that the features depend on."""
        cfg = self.cfg
        keys = "TOKEN_ADAPTER", "PRECISION", "PIXEL_MEAN", "PIXEL_STD", "SWIN", "RESNETS"
        return resume_key(
            self.model.backbone,
            None,
            [file_digest(record["file_name"]) for record in self.records],
            [cfg.MODEL[key] for key in keys],
            [cfg.INPUT[key] for key in ("FORMAT", "MIN_SIZE_TEST", "MAX_SIZE_TEST")],
            cfg.MODEL.CALIBRATION,
            self.model.size_divisibility,
        )
