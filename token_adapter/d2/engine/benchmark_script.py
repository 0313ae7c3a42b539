"""What configs/benchmark.py hands to Detectron2's benchmark script."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from itertools import chain
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader
from omegaconf import OmegaConf
from torch import nn

from token_adapter.d2.config.overrides import flatten
from token_adapter.d2.data.datasets import load_records, read_record_photo
from token_adapter.d2.modeling.build import build_untrained, load_model
from token_adapter.d2.modeling.config import load_config
from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError
from token_adapter.setting import Setting

WARM_UP_IMAGES = 5  # the script reads this many by index
SCRIPT_IMAGES = 100  # and no more than this many


def build_benchmark_model(yaml: str, **overrides: Any) -> nn.Module:
    """Load `MODEL.WEIGHTS`, or keep random weights if it is set to nothing."""
    cfg = _config(yaml, overrides)
    # The script's own log shows the wrapper's keys, and not what they come to.
    logging.getLogger("detectron2").info(
        "Token Adapter runs %s: %s; %s",
        yaml,
        Setting.from_config(cfg).reduction,
        cfg.MODEL.PRECISION,
    )
    return load_model(cfg) if cfg.MODEL.WEIGHTS else build_untrained(cfg)


def build_benchmark_loader(yaml: str, **overrides: Any) -> Any:
    cfg = _config(yaml, overrides)
    records = load_records(cfg.DATASETS.TEST[0], cfg.TEST.MAX_IMAGES or SCRIPT_IMAGES)
    records *= -(-WARM_UP_IMAGES // len(records))
    # The script loads its inputs before it times anything, so workers would gain nothing.
    prepare = architecture(cfg).input_maker(cfg)
    return build_detection_test_loader(
        records,
        mapper=lambda record: prepare.of_dataset(read_record_photo(record), record),
        sampler=range(len(records)),
    )


def configured_device(yaml: str, device: str) -> str:
    return device or _config(yaml, {}).MODEL.DEVICE


def _config(yaml: str, overrides: Mapping[str, Any]) -> CfgNode:
    if not yaml:
        raise InputError("name the config on the command line, as yaml=PATH")
    pairs = (
        (key, OmegaConf.to_container(value) if OmegaConf.is_config(value) else value)
        for key, value in flatten({name: node for name, node in overrides.items() if node})
    )
    return load_config(yaml, list(chain.from_iterable(pairs)))
