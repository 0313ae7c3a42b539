"""Weighing settings against each other, for any module: speed beside a score. Needs only torch."""

from token_adapter.metrics.ap import Objects, average_precision
from token_adapter.metrics.iou import mean_iou
from token_adapter.metrics.metric import Metric, mean_of
from token_adapter.study.modules import compare, tune
from token_adapter.study.trial import Candidate, Measurement
from token_adapter.study.tune import Tuned

Entrant = Candidate  # as the manual of 0.2.0 calls it

__all__ = [
    "Candidate",
    "Entrant",
    "Measurement",
    "Metric",
    "Objects",
    "Tuned",
    "average_precision",
    "compare",
    "mean_iou",
    "mean_of",
    "tune",
]
