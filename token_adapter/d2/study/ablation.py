"""A config's columns in a table: its keys, and its GFLOPs by the paper's protocol."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from token_adapter.d2.modeling.meta_arch import MetaArch, architecture
from token_adapter.hosts.discovery import find_backbone
from token_adapter.measure.flops import count_gflops
from token_adapter.ops.windows import Size
from token_adapter.setting import Setting
from token_adapter.study.rows import SIZE_KEYS, SPAN_KEYS

OTHER_KEYS = ("ENCODER_R", "DEC_LAYERS", "SCALE_TEST", "ZOOM", "PRECISION")


def setting_columns(cfg: CfgNode | None, model: Any) -> dict[str, Any]:
    """A key that plays no part is None. Of several spans, these are the first's."""
    columns = dict.fromkeys((*SPAN_KEYS, *OTHER_KEYS, *SIZE_KEYS))
    if cfg is None or getattr(model, "is_sealed", False):
        return columns
    setting = Setting.from_config(cfg)
    values = setting.encoder_r, setting.dec_layers, setting.scale, setting.zoom, setting.precision
    columns |= {"L_M": 0, **dict(zip(OTHER_KEYS, values, strict=True))}
    columns |= {key: attrgetter(key)(cfg) for key in SIZE_KEYS}
    if setting.spans:
        span, backbone = setting.spans[0], find_backbone(model)
        keys = span.as_keys() | {"L_A": len(backbone.stack(span.stage)) - span.end}
        columns |= {key: keys[key] for key in SPAN_KEYS}
        if len(backbone.stages) == 1:
            columns["STAGE"] = None
    return columns


def published_input(cfg: CfgNode, model: MetaArch, size: Size | None = None) -> Tensor:
    """Return normalised random pixels (1, 3, H, W), at `size` or at that of published timings."""
    _, side = architecture(cfg).benchmarked(cfg)
    seeded = torch.Generator().manual_seed(0)
    image = torch.randint(256, (3, *(size or (side, side))), generator=seeded, dtype=torch.uint8)
    return model.preprocess([model.prepare.at_test_scale({"image": image})]).tensor


def published_part(cfg: CfgNode, model: Any) -> torch.nn.Module:
    scope, _ = architecture(cfg).benchmarked(cfg)
    return model.backbone if scope == "backbone" else model.network()


def gflops_columns(cfg: CfgNode, model: Any, size: Size | None = None) -> dict[str, Any]:
    """These are the GFLOPs of every table."""
    if not has_network(model):
        return {}
    gflops = count_gflops(published_part(cfg, model), published_input(cfg, model, size))
    return {"GFLOPs": gflops, "GFLOPs of": protocol(cfg, size)}


def protocol(cfg: CfgNode, size: Size | None = None) -> str:
    scope, side = architecture(cfg).benchmarked(cfg)
    height, width = size or (side, side)
    return f"the {scope} at {height} x {width}"


def has_network(model: Any) -> bool:
    """Other people's code, or an ONNX file, only predicts."""
    return isinstance(model, MetaArch) and not model.is_sealed
