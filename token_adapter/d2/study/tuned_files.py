"""What `tune` writes: a config or a model folder, and beside it the record of the search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from token_adapter.d2.hook import with_setting
from token_adapter.d2.model_folder import check_model_folder, save_model_folder
from token_adapter.errors import InputError
from token_adapter.io.writing import Outputs
from token_adapter.setting import UNREDUCED
from token_adapter.study.plot import Point, plot_points
from token_adapter.study.reports import as_json
from token_adapter.study.trial import Result
from token_adapter.study.tune import Tuned

FORMAT = 1


class TunedFiles:
    """All are named after `path`, and are checked at once."""

    def __init__(self, path: Path, cfg: CfgNode, inputs: Sequence[Path]) -> None:
        self.path = path = path if path.name not in ("", "..") else path.resolve()
        self.is_folder = not path.suffix or path.is_dir()
        stem = path.name if self.is_folder else path.stem
        self.log, self.passes, self.calibration, self.report, *self.plots = (
            path.with_name(f"{stem}.{suffix}")
            for suffix in ("log", "search.jsonl", "calibration.safetensors", "json", "png", "pdf")
        )
        if self.is_folder and not cfg.MODEL.WEIGHTS:
            raise InputError("a model folder needs a whole model: give --output a .yaml file")
        if self.is_folder:
            check_model_folder(path, inputs)
        self.outputs = Outputs(path.parent, inputs)
        own = [self.calibration, self.report, *self.plots] + [path] * (not self.is_folder)
        self.outputs.check(*(one.name for one in own))

    def save(
        self, cfg: CfgNode, model: nn.Module, tuned: Tuned, notes: Sequence[str], against: str
    ) -> list[Path]:
        outputs, cfg = self.outputs, with_setting(cfg, tuned.choice)
        written, cfg.MODEL.CALIBRATION = [self.path, self.report, *self.plots], ""
        if tuned.calibration is not None:
            outputs.write_bytes(self.calibration.name, tuned.calibration.to_bytes())
            cfg.MODEL.CALIBRATION = str(self.calibration.absolute())
            written.insert(1, self.calibration)
        if self.is_folder:
            save_model_folder(model, cfg, self.path)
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
        label = f"change of {metric}, against {against}"
        plot_points(points, label, outputs, [path.name for path in self.plots])
        return written


def _point(result: Result, metric: str) -> Point:
    """Settings saw different numbers of images, so only their changes compare."""
    own = result.scores[metric]
    margin = own.margin if math.isfinite(own.margin) else 0
    bar = own.change, own.change - margin, own.change + margin
    return Point.of(result, metric)._replace(score=bar)
