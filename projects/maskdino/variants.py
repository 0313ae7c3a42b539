"""The whole Swin-L MaskDINO in several settings, built without Detectron2 or a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from token_adapter.compiling import use_graphs
from token_adapter.measure.stand_in import random_calibration
from token_adapter.ops.backend import plain_ops
from token_adapter.ops.linear import PRECISIONS, set_precision
from token_adapter.patching import apply
from token_adapter.projects.maskdino.decoder import Decoder
from token_adapter.projects.maskdino.network import Head, Network
from token_adapter.projects.maskdino.peers import SWIN_LARGE
from token_adapter.projects.maskdino.pixel_decoder import PixelDecoder
from token_adapter.projects.maskdino.swin import Swin
from token_adapter.reduction.table import METHODS


@dataclass(frozen=True)
class Variant:
    precision: str = "fp32"
    plain: bool = False
    replayed: bool = False
    compiled: bool = False
    reduction: Mapping[str, Any] = field(default_factory=dict)  # arguments of `apply`

    def build(self, network: Network, images: Tensor) -> Callable[[], object]:
        """Return one pass of a copy of `network` in this setting."""
        network = copy.deepcopy(network)
        for part in (network.backbone, network.sem_seg_head.pixel_decoder):
            set_precision(part, PRECISIONS[self.precision])
        if self.reduction:
            calibration = None
            if METHODS[self.reduction.get("method", "paper")].calibrated:
                calibration = random_calibration(network, partial(network, images), [3])
            apply(network, **self.reduction, calibration=calibration)
        use_graphs(network, self.compiled, self.replayed)

        def run() -> object:
            return network(images)

        return plain_ops()(run) if self.plain else run


_REPLAYED = Variant("fp16", replayed=True)
_FAST = {"method": "adaptive", "l_b": 9, "l_m": 9, "encoder_r": 0.5}
_GENTLE = {"method": "adaptive", "l_b": 15, "l_m": 3, "encoder_r": 0.3}
_FOCUS = {"method": "focus", "l_b": 9, "l_m": 9}

# A name that starts with `swin_large` is a packaged config's.
VARIANTS = {
    "plain PyTorch ops, fp32": Variant(plain=True),
    "swin_large": Variant(),
    "fp32, CUDA graphs": Variant(replayed=True),
    "swin_large_gpu": Variant("fp16"),
    "fp16, CUDA graphs": _REPLAYED,
    "the same, compiled": replace(_REPLAYED, compiled=True),
    "the same, paper in all of stage 3": replace(_REPLAYED, reduction={"l_m": 18}),
    "the same, focus in blocks 9 to 17": replace(_REPLAYED, reduction=_FOCUS),
    "swin_large_gentle": Variant(reduction=_GENTLE),
    "swin_large_fast": Variant("bf16", reduction=_FAST),
}


def random_network(device: torch.device) -> Network:
    """Return the COCO instance model, with random weights."""
    with torch.device(device):
        backbone = Swin(**SWIN_LARGE)
        network = Network(backbone, Head(PixelDecoder(backbone.channels), Decoder()))
    return network.to(device).eval()
