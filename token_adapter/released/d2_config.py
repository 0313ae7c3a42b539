from __future__ import annotations

from detectron2.config import CfgNode


def is_segmenter(cfg: CfgNode) -> bool:
    return cfg.MODEL.META_ARCHITECTURE == "TokenAdapterSegmenter"
