"""What a checkpoint of ours records of its config, so that a config that contradicts it is refused.

These are the keys that change what the weights compute, but not their shapes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from token_adapter.d2.modeling.meta_arch import architecture
from token_adapter.errors import InputError
from token_adapter.io.digest import tensors_digest

BACKBONE = "digest of the backbone"  # in a head that was saved without it
BOX_TYPE = "MODEL.MaskDINO.INITIALIZE_BOX_TYPE"


def official_box_types(source: str) -> tuple[str, ...]:
    """Return the values of `BOX_TYPE` that suit an official checkpoint, by its file's name."""
    if not (name := re.search(r"maskdino_(r50|swinl)_50ep_\d00q_[^/]*\.pth(\?|$)", source)):
        return ()
    return ("bitmask", "mask2box") if "maskenhanced" in name[0] else ("no",)


def config_record(cfg: CfgNode) -> dict[str, Any]:
    keys = "MODEL.META_ARCHITECTURE", "INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"
    values = {key: attrgetter(key)(cfg) for key in (*keys, *architecture(cfg).trained_keys(cfg))}
    return json.loads(json.dumps(values))  # tuples and lists alike


def backbone_digest(weights: Mapping[str, Tensor]) -> str:
    return tensors_digest(
        {
            key: tensor.float()
            for key, tensor in weights.items()
            if key.startswith("backbone.") and tensor.is_floating_point()
        }
    )


def check_record(
    record: Mapping[str, Any], cfg: CfgNode, weights: Mapping[str, Tensor], source: object
) -> None:
    """`weights` are all that the model is about to get."""
    configured, box_types = config_record(cfg), official_box_types(str(source))
    if box_types and not record and configured.get(BOX_TYPE) not in box_types:
        record = {BOX_TYPE: box_types[0]}
    for key, value in configured.items():
        if record.get(key, value) != value:
            raise InputError(
                f"{source} needs {key} {record[key]}, but the config has {value}: "
                "set that, or remove yours"
            )
    if BACKBONE in record and record[BACKBONE] != backbone_digest(weights):
        raise InputError(f"{source} was trained on another backbone than MODEL.BACKBONE.WEIGHTS")
