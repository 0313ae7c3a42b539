"""The original MaskDINO beside ours: Swin-L in fp32, with random weights, at 800 x 1199.

    python -m benchmarks.original path/to/MaskDINO

It needs a checkout of IDEA-Research/MaskDINO (commit 3831d85), with nothing compiled: on a CPU the
original takes its PyTorch fallback.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.projects.deeplab import add_deeplab_config
from torch import nn

from benchmarks.saving import save_results
from token_adapter.d2 import load_config
from token_adapter.d2.modeling.build import build_untrained
from token_adapter.measure.timer import time_in_turns, timed
from token_adapter.ops.versions import trust_versions

CONFIG = "coco/instance-segmentation/swin/maskdino_R50_bs16_50ep_4s_dowsample1_2048.yaml"
SIZE, TURNS = (800, 1199), 2


def build_original(checkout: Path) -> nn.Module:
    sys.path.insert(0, str(checkout))
    sys.modules["MultiScaleDeformableAttention"] = ModuleType("not compiled")
    add_deeplab_config(cfg := get_cfg())
    import_module("maskdino").add_maskdino_config(cfg)
    cfg.merge_from_file(str(checkout / "configs" / CONFIG))
    cfg.MODEL.DEVICE = "cpu"
    return build_model(cfg).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    torch.manual_seed(0)
    original = build_original(parser.parse_args().checkout)
    ours = build_untrained(load_config("coco/instance/swin_large", ["MODEL.DEVICE", "cpu"]))
    trust_versions(ours)  # as the commands do
    image = torch.randint(256, (3, *SIZE), dtype=torch.uint8)
    timed(partial(original, [{"image": image[:, :128, :128]}]))  # it keeps nothing for a size
    timed(partial(ours, [{"image": image}]))
    models = {"the original": original, "ours": ours}
    passes = {name: partial(model, [{"image": image}]) for name, model in models.items()}
    latencies = time_in_turns(passes, TURNS, warm_up=0)
    rows = [
        {"model": name}
        | {f"{kind}_seconds": round(seconds, 1) for kind, seconds in latency._asdict().items()}
        | {"speed_up": round(latencies["the original"].median / latency.median, 1)}
        | {"passes": TURNS, "threads": torch.get_num_threads()}
        for name, latency in latencies.items()
    ]
    save_results("original", rows)


if __name__ == "__main__":
    main()
