"""One evaluation on a device and on the CPU, to see if the device gives the same answers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.evaluation.scores import agreement, headline_scores
from token_adapter.d2.modeling.build import configure_torch, load_model
from token_adapter.d2.modeling.config import load_config
from token_adapter.d2.modeling.result import Result
from token_adapter.io.writing import Outputs

IMAGES = 16
# Queries of nearly equal scores trade ranks between devices, so the results are not identical.
LEAST_AGREEMENT, MOST_SCORE_CHANGE = 0.95, 1.0


def check_evaluation(config: str, device: str, overrides: Sequence[Any] = ()) -> dict[str, Any]:
    """Return both devices' scores, the lowest agreement of an image's results, and `passed`."""
    (scores, results), (cpu_scores, cpu_results) = (
        _evaluate(config, name, overrides) for name in (device, "cpu")
    )
    lowest = min(agreement(results[index], cpu_results[index], True) for index in cpu_results)
    is_close = all(abs(scores[name] - cpu_scores[name]) <= MOST_SCORE_CHANGE for name in scores)
    return {
        "images": len(cpu_results),
        "scores": scores,
        "cpu_scores": cpu_scores,
        "lowest_agreement": lowest,
        "passed": is_close and lowest >= LEAST_AGREEMENT,
    }


def _evaluate(
    config: str, device: str, overrides: Sequence[Any]
) -> tuple[dict[str, float], dict[int, Result]]:
    """All is as by default, but for TF32, which a CPU does not have."""
    keys = ["MODEL.DEVICE", device, "TEST.MAX_IMAGES", IMAGES, "FLOAT32_PRECISION", "highest"]
    cfg, results = load_config(config, [*keys, *overrides]), dict[int, Result]()
    with TemporaryDirectory() as folder, configure_torch(cfg):
        evaluation = Evaluation(cfg, cfg.DATASETS.TEST[0], Outputs(Path(folder)))
        return headline_scores(evaluation.run(load_model(cfg), results.__setitem__)), results
