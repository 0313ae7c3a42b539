"""Refusing keys that would be accepted and then change nothing."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from detectron2.config import CfgNode

from token_adapter.d2.config.yaml_files import read_yaml
from token_adapter.errors import InputError
from token_adapter.setting import SECTION

TABLE = Path(__file__).with_suffix(".yaml")


def refuse_unused_keys(cfg: CfgNode, keys: Collection[str]) -> None:
    table, model = read_yaml(TABLE), cfg.MODEL.META_ARCHITECTURE
    if model not in table:  # another library's model may read any key
        return
    choices = cfg.MODEL.BACKBONE.NAME, cfg.INPUT.DATASET_MAPPER_NAME, cfg.SOLVER.OPTIMIZER
    for choice in (model, *choices, "every model of ours"):
        for key in keys:
            matches = [glob for glob in table.get(choice, ()) if fnmatchcase(key, glob.lstrip("!"))]
            if not matches or matches[-1].startswith("!"):
                continue
            if choice == "TokenAdapterOnnx":
                raise InputError(
                    f"an ONNX file's setting, input size and {key} are fixed: export it again"
                )
            raise InputError(f"{key} has no effect with {choice}: remove it")


def refuse_span_without_blocks(cfg: CfgNode, keys: Collection[str]) -> None:
    """`keys` are those that were set. An explicit L_M of 0 turns a span off on purpose."""
    section = cfg.MODEL.TOKEN_ADAPTER
    if section.L_M or section.MORE_SPANS or f"{SECTION}.L_M" in keys:
        return
    working = {"ENCODER_R", "MORE_SPANS", *(["METHOD"] if section.ENCODER_R else [])}
    if idle := [name for name in section if f"{SECTION}.{name}" in keys and name not in working]:
        raise InputError(
            f"{SECTION}.{idle[0]} reduces nothing without {SECTION}.L_M, the number of blocks"
        )
