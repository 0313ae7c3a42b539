"""`TEST.EXPECTED_RESULTS`: failing a run whose scores are not the ones that the config states."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from token_adapter.errors import InputError


def expected_results(cfg: CfgNode) -> list[tuple[str, str, float, float]]:
    try:
        return [
            (str(task), str(metric), float(value), float(tolerance))
            for task, metric, value, tolerance in cfg.TEST.EXPECTED_RESULTS
        ]
    except (TypeError, ValueError) as error:
        raise InputError("TEST.EXPECTED_RESULTS must look like [[segm, AP, 52.1, 0.2]]") from error


def require_expected(cfg: CfgNode, results: Mapping[str, Any]) -> None:
    for task, metric, value, tolerance in expected_results(cfg):
        found = results[task].get(metric, math.nan) if type(results.get(task)) is dict else math.nan
        if not abs(found - value) <= tolerance:
            raise InputError(
                f"{task} {metric} is {found:.2f}, but TEST.EXPECTED_RESULTS says "
                f"{value:g} within {tolerance:g}"
            )
