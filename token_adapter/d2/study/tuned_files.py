"""What `tune` writes: a config or a model folder, and beside it the record of the search."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from torch import nn

from token_adapter.d2.modeling.classes import class_names
from token_adapter.d2.modeling.hook import with_setting
from token_adapter.d2.modeling.model_folder import check_model_folder, write_model_folder
from token_adapter.d2.modeling.verdict import with_verdict
from token_adapter.d2.study.examples import WORST_ROWS, Study
from token_adapter.errors import InputError
from token_adapter.io.writing import Outputs
from token_adapter.metrics.intervals import Change, Spread
from token_adapter.setting import UNREDUCED
from token_adapter.study.plot import plot_score
from token_adapter.study.rows import as_json
from token_adapter.study.trial import Measurement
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
        config_files = [] if self.is_folder else [path, self.calibration]
        files = self.report, self.sheet, *self.plots, *config_files
        self.outputs.check(*(file.name for file in files))

    def save_setting(
        self, cfg: CfgNode, model: nn.Module, tuned: Tuned, verdict: Sequence[str]
    ) -> None:
        cfg = with_verdict(with_setting(cfg, tuned.choice), model, "\n".join(verdict))
        if self.is_folder:
            write_model_folder(model, cfg, tuned.calibration, self.path)
            return
        cfg.MODEL.CALIBRATION = self.calibration.name if tuned.calibration else ""
        if tuned.calibration:
            self.outputs.write_bytes(self.calibration.name, tuned.calibration.to_bytes())
        del cfg.MODEL["DEVICE"]  # so that the file also opens on a machine without this one
        comments = "".join(f"# {' '.join(line.splitlines())}\n" for line in verdict)
        self.outputs.write_text(self.path.name, comments + cfg.dump())
        if not tuned.calibration:
            self.outputs.remove(self.calibration.name)

    def save_report(self, study: Study, tuned: Tuned) -> None:
        classes = class_names(study.cfg)
        report = {
            "format": FORMAT,
            "scored_against": study.scored_against,
            "is_searched": tuned.is_searched,
            "is_confirmed": tuned.is_confirmed,
            "confirmed": as_json(tuned.confirmed, classes),
            "search": [as_json(row, classes) for row in tuned.frontier],
            "warnings": tuned.warnings,
        }
        self.outputs.write_json(self.report.name, report)
        self.outputs.remove(self.sheet.name)
        if study.whole_model and tuned.choice != study.variants.base:
            chosen = study.variants.candidate(tuned.choice)
            sheet = study.worst_sheet([(chosen, image) for image in tuned.worst[:WORST_ROWS]])
            with self.outputs.writing(self.sheet.name) as scratch:
                sheet.save(scratch, quality=90)
        # Settings saw different numbers of images, so only their changes compare.
        label = f"change of {study.metric.name}, against {study.scored_against}"
        rows = [
            Measurement(UNREDUCED, UNREDUCED, 0, 0, Spread(1, 1, 1), {label: Change(0, 0, 0, 0)})
        ]
        choice = tuned.confirmed._replace(name="the choice, on unseen images", family="choice")
        for row in (*tuned.frontier, choice):
            (change,) = row.scores.values()
            rows.append(row._replace(scores={label: change._replace(score=change.change)}))
        plot_score(rows, label, self.outputs, [path.name for path in self.plots])

    def written(self) -> list[Path]:
        paths = self.path, self.calibration, self.report, self.sheet, *self.plots
        return [path for path in paths if path.exists()]
