from __future__ import annotations

from detectron2.config import CfgNode

from token_adapter.modeling.choices import require_choice as require_choice


def is_segmenter(cfg: CfgNode) -> bool:
    return cfg.MODEL.META_ARCHITECTURE == "TokenAdapterSegmenter"
