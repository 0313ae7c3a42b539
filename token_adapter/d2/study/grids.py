"""Reading `--setting`: one setting, a grid of them, or a whole config."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from itertools import product
from math import prod

from detectron2.config import CfgNode

from token_adapter.d2.config.loading import load_config, with_overrides
from token_adapter.d2.study.settings import Setting, changed
from token_adapter.errors import InputError
from token_adapter.modeling.choices import require_choice
from token_adapter.modeling.hook import spans_from_config, without_reduction
from token_adapter.ops.linear import PRECISIONS

logger = logging.getLogger(__name__)

MOST_SETTINGS = 200
_OF_MODEL = ("PRECISION", "CALIBRATION", "COMPILE", "CUDA_GRAPHS")
_COMMA = re.compile(r",(?![^\[\]]*\])")  # outside a list


def parse_grid(
    cfg: CfgNode,
    text: str,
    depth: Callable[[CfgNode], int] | None = None,
    overrides: Sequence[str] = (),
) -> list[Setting]:
    """Read `METHOD=lines,adaptive,L_M=2:6:2,L_A=0`, or a config's name, as every combination.

    `L_A` blocks follow the span, of the `depth(cfg)` that there are. `overrides` are the command's.
    """
    axes: dict[str, list[str]] = {}
    key = "CONFIG"
    for part in _COMMA.split(text):
        if "=" in part:
            name, part = part.split("=", 1)
            key = name.strip() if "." in name else name.strip().upper()
            if key in axes:
                raise InputError(f"the setting {text!r} gives {key} twice")
        if not key or not part.strip():
            raise InputError(f"a setting looks like METHOD=lines,L_B=9,L_M=9, got {text!r}")
        axes.setdefault(key, []).extend(_values(key, part.strip()))
    if (count := prod(map(len, axes.values()))) > MOST_SETTINGS:
        raise InputError(f"{text!r} makes {count} settings, and the most is {MOST_SETTINGS}")
    combinations = (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    return [_setting(cfg, keys, depth, overrides) for keys in combinations]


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


def _setting(
    cfg: CfgNode,
    keys: dict[str, str],
    depth: Callable[[CfgNode], int] | None,
    overrides: Sequence[str],
) -> Setting:
    own, notes = without_reduction(cfg), []
    if "CONFIG" in keys:
        notes.append(keys.pop("CONFIG"))
        own = _whole_config(notes[0], cfg, overrides)
    scale = _number(float, "SCALE", keys.pop("SCALE", "1"))
    if not 0 < scale <= 1:
        raise InputError(f"SCALE must be above 0 and at most 1, got {scale}")
    others = {key: keys.pop(key) for key in list(keys) if "." in key or key in _OF_MODEL}
    own = with_overrides(own, {("." not in k) * "MODEL." + k: v for k, v in others.items()})
    own.MODEL.PRECISION = own.MODEL.PRECISION.lower()
    require_choice(own, "MODEL.PRECISION", PRECISIONS)
    notes += [f"{key} {value}" for key, value in others.items() if not key.endswith("PRECISION")]
    notes += [own.MODEL.PRECISION] * (own.MODEL.PRECISION != cfg.MODEL.PRECISION)

    after = keys.pop("L_A", None)
    own = changed(own, **keys)
    if after is not None:
        if depth is None or ("L_B" in keys) == ("L_M" in keys):
            raise InputError("L_A goes with either L_B or L_M, and the other follows from it")
        given, other = ("L_B", "L_M") if "L_B" in keys else ("L_M", "L_B")
        count, blocks = _number(int, "L_A", after), depth(own)
        rest = blocks - count - own.MODEL.TOKEN_ADAPTER[given]
        if rest < 0:
            raise InputError(f"{given} + L_A is {keys[given]} + {after}, of {blocks} blocks")
        own = changed(own, **{other: rest})
    if keys.keys() - {"ENCODER_R"} and "L_M" not in keys and not spans_from_config(own):
        logger.warning("a setting with %s but no L_M reduces no block", min(keys))
    return Setting(own, scale, "; ".join(notes))


def _number(kind: Callable[[str], float], key: str, text: str) -> float:
    try:
        return kind(text)
    except ValueError:
        raise InputError(f"{key} must be a number, got {text!r}") from None


def _whole_config(name: str, cfg: CfgNode, overrides: Sequence[str]) -> CfgNode:
    """It takes the command's data, device and overrides, but for those that make it a setting."""
    its_own = tuple(f"MODEL.{key}" for key in ("TOKEN_ADAPTER", *_OF_MODEL))
    pairs = zip(overrides[::2], overrides[1::2], strict=True)
    own = load_config(name, [w for pair in pairs if not pair[0].startswith(its_own) for w in pair])
    own.DATASETS.TEST, own.DATASETS.TEST_FILES = cfg.DATASETS.TEST, cfg.DATASETS.TEST_FILES.clone()
    own.MODEL.DEVICE, own.TEST.MAX_IMAGES = cfg.MODEL.DEVICE, cfg.TEST.MAX_IMAGES
    return own
