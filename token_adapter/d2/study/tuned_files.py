"""What `tune` writes: a config or a model folder, and beside it the record of the search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from PIL import Image
from torch import nn

from token_adapter.d2.modeling.hook import with_setting
from token_adapter.d2.modeling.model_folder import check_model_folder, write_model_folder
from token_adapter.errors import InputError
from token_adapter.io.writing import Outputs
from token_adapter.setting import UNREDUCED
from token_adapter.study.plot import Point, plot_points
from token_adapter.study.reports import as_json, objects_as_json
from token_adapter.study.trial import Result
from token_adapter.study.tune import Tuned

FORMAT = 1
_SUFFIXES = "log", "search.jsonl", "calibration.safetensors", "json", "worst.jpg", "png", "pdf"


class TunedFiles:
    """All are named after `path`, and are checked at once."""

    def __init__(self, path: Path, cfg: CfgNode, inputs: Sequence[Path]) -> None:
        self.path = path = path if path.name not in ("", "..") else path.resolve()
        self.is_folder = path.suffix not in (".yaml", ".yml")
        if self.is_folder and path.suffix[1:].isalpha() and not path.is_dir():
            raise InputError(f"--output is a .yaml file or a model folder, and {path} is neither")
        # No two outputs may share a file.
        stem = path.stem if path.suffix == ".yaml" else f"{path.name}.tuning"
        self.log, self.passes, self.calibration, self.report, self.sheet, *self.plots = (
            path.with_name(f"{stem}.{suffix}") for suffix in _SUFFIXES
        )
        if self.is_folder and not cfg.MODEL.WEIGHTS:
            raise InputError("a model folder needs a whole model: give --output a .yaml file")
        if self.is_folder:
            check_model_folder(path, inputs)
        self.outputs = Outputs(path.parent, inputs)
        own = [self.report, self.sheet, *self.plots] + [path, self.calibration] * (
            not self.is_folder
        )
        self.outputs.check(*(one.name for one in own))

    def save_setting(
        self, cfg: CfgNode, model: nn.Module, tuned: Tuned, notes: Sequence[str]
    ) -> None:
        cfg = with_setting(cfg, tuned.choice)
        if self.is_folder:
            write_model_folder(model, cfg, tuned.calibration, self.path)
            return
        cfg.MODEL.CALIBRATION = self.calibration.name if tuned.calibration else ""
        if tuned.calibration:
            self.outputs.write_bytes(self.calibration.name, tuned.calibration.to_bytes())
        del cfg.MODEL["DEVICE"]  # so that the file also opens on a machine without this one
        comments = "".join(f"# {' '.join(note.splitlines())}\n" for note in notes)
        self.outputs.write_text(self.path.name, comments + cfg.dump())
        if not tuned.calibration:
            self.outputs.remove(self.calibration.name)

    def save_report(
        self, tuned: Tuned, against: str, names: Sequence[str], sheet: Image.Image | None
    ) -> None:
        """`names` are the classes'."""

        def listed(result: Result, images: int) -> dict[str, Any]:
            return as_json(result) | objects_as_json(result.objects, names) | {"images": images}

        outputs, (metric,) = self.outputs, tuned.confirmed.scores
        report: dict[str, Any] = {"format": FORMAT, "scored_against": against}
        report |= {"is_searched": tuned.is_searched, "is_confirmed": tuned.is_confirmed}
        report["confirmed"] = listed(tuned.confirmed, tuned.images)
        report["search"] = [listed(*one) for one in tuned.frontier]
        outputs.write_json(self.report.name, report | {"warnings": tuned.warnings})
        outputs.remove(self.sheet.name)
        if sheet:
            with outputs.writing(self.sheet.name) as scratch:
                sheet.save(scratch, quality=90)
        points = [Point(UNREDUCED, "", (1, 1, 1), (0, 0, 0))]
        points += [_point(result, metric) for result, _ in tuned.frontier]
        points.append(_point(tuned.confirmed, metric)._replace(series="confirmed", label=""))
        label = f"change of {metric}, against {against}"
        plot_points(points, label, outputs, [path.name for path in self.plots])

    def written(self) -> list[Path]:
        paths = self.path, self.calibration, self.report, self.sheet, *self.plots
        return [path for path in paths if path.exists()]


def _point(result: Result, metric: str) -> Point:
    """Settings saw different numbers of images, so only their changes compare."""
    own = result.scores[metric]
    margin = own.margin if math.isfinite(own.margin) else 0
    bar = own.change, own.change - margin, own.change + margin
    return Point.of(result, metric)._replace(score=bar)
