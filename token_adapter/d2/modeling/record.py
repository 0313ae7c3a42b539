"""What a checkpoint of ours records of its config, so that a config that contradicts it is refused.

These are the keys that change what the weights compute, but not their shapes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError
from token_adapter.io.digest import tensors_digest

BACKBONE = "digest of the backbone"  # in a head that was saved without it


def config_record(cfg: CfgNode) -> dict[str, Any]:
    keys = "MODEL.META_ARCHITECTURE", "INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"
    values = {key: attrgetter(key)(cfg) for key in (*keys, *architecture(cfg).trained_keys(cfg))}
    return json.loads(json.dumps(values))  # tuples and lists alike


def backbone_digest(weights: Mapping[str, Tensor]) -> str:
    own = {key: one for key, one in weights.items() if key.startswith("backbone.")}
    return tensors_digest({key: one.float() for key, one in own.items() if one.is_floating_point()})


def check_record(
    record: Mapping[str, Any], cfg: CfgNode, weights: Mapping[str, Tensor], source: object
) -> None:
    """`weights` are all that the model is about to get."""
    given = config_record(cfg)
    for key in [key for key in record if key in given and record[key] != given[key]]:
        raise InputError(
            f"{source} needs {key} {record[key]}, but the config has {given[key]}: "
            "set that, or remove yours"
        )
    if BACKBONE in record and record[BACKBONE] != backbone_digest(weights):
        raise InputError(f"{source} was trained on another backbone than MODEL.BACKBONE.WEIGHTS")
