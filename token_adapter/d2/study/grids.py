"""The configs that `compare` tries: what `--setting` names, or the usual ones."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from itertools import product
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from token_adapter.d2.config.overrides import with_overrides
from token_adapter.d2.modeling.config import load_config
from token_adapter.d2.modeling.hook import without_reduction
from token_adapter.errors import InputError
from token_adapter.hosts.discovery import backbone_of, encoder_layers, find_backbone
from token_adapter.io.urls import hide_secrets
from token_adapter.reduction.methods import METHODS, is_calibrated
from token_adapter.reduction.span import Span
from token_adapter.setting import CONFIG_KEYS, SECTION, Setting

logger = logging.getLogger(__name__)

MOST_SETTINGS = 200
_OF_MODEL = {key: f"MODEL.{key}" for key in ("PRECISION", "CALIBRATION", "COMPILE", "CUDA_GRAPHS")}
_FULL_NAMES = _OF_MODEL | {"DEC_LAYERS": CONFIG_KEYS["dec_layers"], "ZOOM": CONFIG_KEYS["zoom"]}
# Short keys of which a setting's name says nothing.
_UNNAMED = ("RP_H", "RP_W", "EJECT_THRESHOLD", "CALIBRATION", "COMPILE", "CUDA_GRAPHS")
_COMMA = re.compile(r",(?![^\[\]]*\])")  # outside a list


class _SpanDoesNotFit(InputError):
    """A span needs more blocks than its stage has."""


def parse_grid(
    cfg: CfgNode, text: str, depth: Callable[[CfgNode], int], overrides: Sequence[str] = ()
) -> list[tuple[CfgNode, str]]:
    """Read `METHOD=lines,adaptive,L_M=2:6:2,L_A=0`, or a config's name, as every combination.

    Each config comes with a note of what sets it apart beside its setting, such as another key.
    `L_A` blocks follow the span, of the `depth(cfg)` that there are. `overrides` are the command's.
    A grid over several stages leaves out the spans that a stage is too short for.
    """
    axes: dict[str, list[str]] = {}
    key = "CONFIG"
    for part in [text] if _is_path(text) else _COMMA.split(text):
        if "=" in part and not _is_path(part.strip()):
            name, part = part.split("=", 1)
            key = name.strip() if "." in name else name.strip().upper()
            if key in axes:
                raise InputError(f"the setting {text!r} gives {key} twice")
        if not key or not part.strip():
            raise InputError(f"a setting looks like METHOD=lines,L_B=9,L_M=9, got {text!r}")
        axes.setdefault(key, []).extend(_values(key, part.strip()))
    if (count := math.prod(map(len, axes.values()))) > MOST_SETTINGS:
        raise InputError(f"{text!r} makes {count} settings, and the most is {MOST_SETTINGS}")
    combinations = (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    configs, misfits = [], list[_SpanDoesNotFit]()
    for keys in combinations:
        try:
            configs.append(_combination(cfg, keys, depth, overrides))
        except _SpanDoesNotFit as misfit:
            misfits.append(misfit)
    if misfits and not (configs and len(axes.get("STAGE", ())) > 1):
        raise misfits[0]
    if misfits:
        logger.warning("%d of %s are left out, as in: %s", len(misfits), text, misfits[0])
    return configs


def _is_path(text: str) -> bool:
    try:
        return bool(text) and Path(text).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a name, or no one's home
        return False


def _values(key: str, text: str) -> list[str]:
    """Expand `first:last:step`, which includes both ends."""
    if not re.fullmatch(r"[-+\d.\s]*(:[-+\d.\s]*)+", text):
        return [text]
    try:
        first, last, step = map(Decimal, f"{text}:1".split(":")[: max(3, text.count(":") + 1)])
    except (InvalidOperation, ValueError):
        first = last = step = Decimal(0)
    if step <= 0 or not 0 <= (last - first) / step < MOST_SETTINGS:
        raise InputError(f"a range is first:last:step, such as {key}=2:6:2, got {text!r}")
    return [str(first + step * index) for index in range(int((last - first) / step) + 1)]


def _combination(
    cfg: CfgNode, keys: dict[str, str], depth: Callable[[CfgNode], int], overrides: Sequence[str]
) -> tuple[CfgNode, str]:
    name, after = keys.pop("CONFIG", ""), keys.pop("L_A", None)
    scale = _number(float, "SCALE", keys.pop("SCALE", "1"))
    if not 0 < scale <= 1:
        raise InputError(f"SCALE must be above 0 and at most 1, got {scale}")
    config = _whole_config(name, cfg, overrides) if name else without_reduction(cfg)
    config = changed(config, **keys)
    config.INPUT.SCALE_TEST = round(config.INPUT.SCALE_TEST * scale, 4)
    span = config.MODEL.TOKEN_ADAPTER
    if after is not None:
        if ("L_B" in keys) == ("L_M" in keys):
            raise InputError("L_A goes with either L_B or L_M, and the other follows from it")
        given, other = ("L_B", "L_M") if "L_B" in keys else ("L_M", "L_B")
        span[other] = depth(config) - _number(int, "L_A", after) - span[given]
        if span[other] < 0:
            raise _SpanDoesNotFit(
                f"{given} + L_A is {span[given]} + {after}, of {depth(config)} blocks"
            )
    if "STAGE" in keys and span.L_M and (blocks := depth(config)) < span.L_B + span.L_M:
        where = f"stage {span.STAGE} has {blocks} blocks"
        raise _SpanDoesNotFit(f"L_B + L_M is {span.L_B} + {span.L_M}, but {where}")
    of_span = keys.keys() & {"R", *Span().as_keys()}
    if of_span and "L_M" not in keys and not Setting.from_config(config).spans:
        logger.warning("a setting with %s but no L_M reduces no block", min(of_span))
    notes = [
        f"{key} {value}"
        for key, value in keys.items()
        if key in _UNNAMED or ("." in key and key not in CONFIG_KEYS.values())
    ]
    return config, hide_secrets("; ".join(filter(None, [name, *notes])))


def _number(kind: Callable[[str], float], key: str, text: str) -> float:
    try:
        return kind(text)
    except ValueError:
        raise InputError(f"{key} must be a number, got {text!r}") from None


def _whole_config(name: str, cfg: CfgNode, overrides: Sequence[str]) -> CfgNode:
    """It takes the command's data, device and overrides, but for those that make it a setting."""
    kept_keys = (SECTION, *_OF_MODEL.values())
    pairs = zip(overrides[::2], overrides[1::2], strict=True)
    if name.endswith(".onnx"):  # it holds all the rest
        kept_keys = ("MODEL", "INPUT")
    words = [word for pair in pairs if not pair[0].startswith(kept_keys) for word in pair]
    config = load_config(name, words)
    config.DATASETS.update(TEST=cfg.DATASETS.TEST, TEST_FILES=cfg.DATASETS.TEST_FILES.clone())
    config.MODEL.DEVICE, config.TEST.MAX_IMAGES = cfg.MODEL.DEVICE, cfg.TEST.MAX_IMAGES
    return config


def changed(cfg: CfgNode, **keys: Any) -> CfgNode:
    """Return `cfg` with `keys` changed, as `--setting` spells them. `R` sets both ratios."""
    if "R" in keys:
        keys = dict.fromkeys(("R_H", "R_W"), keys.pop("R")) | keys
    names = (key if "." in key else _FULL_NAMES.get(key, f"{SECTION}.{key}") for key in keys)
    result = with_overrides(cfg, dict(zip(names, keys.values(), strict=True)))
    result.MODEL.PRECISION = Setting.from_config(result).precision  # which checks all the keys
    return result


def stack_depth(cfg: CfgNode, model: nn.Module) -> int:
    """Count the blocks of the configured stage, or of a plain ViT."""
    return len(find_backbone(model).stack(cfg.MODEL.TOKEN_ADAPTER.STAGE))


def last_blocks(cfg: CfgNode, depth: int, count: int, **keys: Any) -> CfgNode:
    return changed(cfg, L_B=depth - count, L_M=count, **keys)


def usual_configs(cfg: CfgNode, model: nn.Module) -> list[CfgNode]:
    """Return the config's own setting, each method on three spans, and the encoder's reduction.

    A method that needs a calibration is there only if the config uses it.
    """
    plain, configs = without_reduction(cfg), [cfg]
    if backbone_of(model):
        depth = stack_depth(cfg, model)
        counts = sorted({math.ceil(depth / 4), math.ceil(depth / 2), depth})
        methods = [name for name in METHODS if not is_calibrated(name)]
        configs += [last_blocks(plain, depth, n, METHOD=m) for m in methods for n in counts]
    if cfg.MODEL.WEIGHTS and encoder_layers(model):
        configs.append(changed(plain, ENCODER_R=0.5))
    return configs
