"""What `tune` writes: a config or a model folder, and beside it the record of the search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.model_folder import check_model_folder, save_model_folder
from token_adapter.d2.outputs import Outputs
from token_adapter.d2.study.subject import ConfigSubject
from token_adapter.errors import InputError
from token_adapter.study.plot import UNREDUCED, Point, plot_points
from token_adapter.study.reports import as_json
from token_adapter.study.trial import Result
from token_adapter.study.tuning import Tuned

FORMAT = 1


class TunedFiles:
    """All are named after `path`. Entering checks that they may be written."""

    def __init__(self, path: Path, cfg: CfgNode) -> None:
        self.path = path = path if path.name not in ("", "..") else path.resolve()
        self.is_folder = not path.suffix or path.is_dir()
        stem = path.name if self.is_folder else path.stem
        self.log, self.notebook, self.calibration, self.report, *self.plots = (
            path.with_name(f"{stem}.{suffix}")
            for suffix in ("log", "search.jsonl", "calibration.safetensors", "json", "png", "pdf")
        )
        if self.is_folder and not cfg.MODEL.WEIGHTS:
            raise InputError("a model folder needs a whole model: give --output a .yaml file")
        if self.is_folder:
            check_model_folder(path)
        self._outputs = Outputs(path.parent, lambda one: one == path and _is_first_release(one))

    def __enter__(self) -> TunedFiles:
        self._outputs.__enter__()
        own = [self.calibration, self.report, *self.plots] + [self.path] * (not self.is_folder)
        try:
            self._outputs.check(*(path.name for path in own))
        except InputError:
            self._outputs.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._outputs.__exit__()

    def save(
        self, subject: ConfigSubject, tuned: Tuned, notes: Sequence[str], against: str
    ) -> list[Path]:
        outputs, cfg = self._outputs, subject.config(tuned.choice)
        written = [self.path, self.report, *self.plots]
        if tuned.calibration is not None:
            with outputs.replacing(self.calibration.name) as scratch:
                tuned.calibration.save(scratch)
            cfg.MODEL.CALIBRATION = str(self.calibration.absolute())
            written.insert(1, self.calibration)
        if self.is_folder:
            save_model_folder(subject.model, cfg, self.path)
        else:
            del cfg.MODEL["DEVICE"]  # so that the file also opens on a machine without this one
            comments = "".join(f"# {' '.join(note.splitlines())}\n" for note in notes)
            outputs.write_text(self.path.name, comments + cfg.dump())

        (metric,) = tuned.confirmed.scores
        report: dict[str, Any] = {"format": FORMAT, "scored_against": against}
        report["confirmed"] = as_json(tuned.confirmed) | {"images": tuned.images}
        report["search"] = [as_json(result) | {"images": count} for result, count in tuned.frontier]
        outputs.write_json(self.report.name, report | {"warnings": tuned.warnings})
        points = [Point(UNREDUCED, "", (1, 1, 1), (0, 0, 0))]
        points += [_point(result, metric) for result, _ in tuned.frontier]
        points.append(_point(tuned.confirmed, metric)._replace(series="confirmed", label=""))
        png, pdf = (outputs.replacing(path.name) for path in self.plots)
        with png as first, pdf as second:
            plot_points(points, f"change of {metric}, against {against}", [first, second])
        return written


def _point(result: Result, metric: str) -> Point:
    """Settings saw different numbers of images, so only their changes compare."""
    own = result.scores[metric]
    margin = own.margin if math.isfinite(own.margin) else 0
    bar = own.change, own.change - margin, own.change + margin
    return Point.of(result, metric)._replace(score=bar)


def _is_first_release(path: Path) -> bool:
    """It kept no ledger, and began the config with one comment."""
    with path.open("rb") as file:
        first = file.readline(1000)
    return first.startswith(b"# ") and b"x for the " in first and b", feature error " in first
