"""Weighing settings against each other, for any module: speed beside a score. Needs only torch."""

from token_adapter.study.choices import Choice
from token_adapter.study.detections import Objects, average_precision
from token_adapter.study.metrics import Metric, mean_iou, mean_of
from token_adapter.study.modules import compare, tune
from token_adapter.study.trial import Entrant, Result
from token_adapter.study.tuning import Tuned

__all__ = [
    "Choice",
    "Entrant",
    "Metric",
    "Objects",
    "Result",
    "Tuned",
    "average_precision",
    "compare",
    "mean_iou",
    "mean_of",
    "tune",
]
