"""`runs.csv`, to which every evaluation in a folder adds its row.

`runs.jsonl` keeps each run's config, which tells what a later run changes, and its resampled
scores, from which `report` pairs any two runs.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.config.overrides import flatten
from token_adapter.d2.engine.evaluation import Evaluation
from token_adapter.d2.evaluation.scores import headline_scores
from token_adapter.d2.study.ablation import OTHER_KEYS, gflops_columns, setting_columns
from token_adapter.errors import InputError
from token_adapter.io.digest import digest
from token_adapter.io.spreadsheets import Spreadsheet
from token_adapter.io.writing import refuse_to_replace, replacing
from token_adapter.metrics.intervals import resampling
from token_adapter.setting import CONFIG_KEYS, SECTION, Setting
from token_adapter.study.rows import FORMAT, SIZE_KEYS, SPAN_KEYS, read_run_records

COLUMNS = [*SPAN_KEYS, *OTHER_KEYS, "box AP", "mask AP", "PQ", "mIoU", "prompted mIoU"]
COLUMNS += ["GFLOPs", "im/s", "GFLOPs of", "setting", "dataset", "images", "IMS_PER_BATCH"]
COLUMNS += ["WEIGHTS", "hardware", "format", "run", "image set", *SIZE_KEYS]
# Keys that another column tells, or that change no evaluation.
_TOLD = {f"{SECTION}.{key}" for key in (*SPAN_KEYS, "ENCODER_R", "RESTORE", "SELECTIONS")}
_TOLD |= {*CONFIG_KEYS.values(), *SIZE_KEYS, "MODEL.WEIGHTS", "MODEL.DEVICE", "DATASETS.TEST"}
_TOLD |= {"TEST.IMS_PER_BATCH", "TEST.MAX_IMAGES", "TEST.EXPECTED_RESULTS", "OUTPUT_DIR"}
_TOLD_SECTIONS = ("SOLVER.", "DATASETS.TRAIN", "MODEL.TUNED.", "MODEL.ONNX.")
LONGEST_VALUE = 200  # a longer one, such as a list of classes, is told by its hash


class RunsFile:
    """No cell is ever lost, so a spreadsheet may save it, with columns moved, added or cut."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "runs.csv"
        self._read()

    def append(
        self,
        cfg: CfgNode,
        model: Any,
        results: Sequence[dict[str, Any]],
        evaluations: Sequence[Evaluation],
    ) -> None:
        shared = setting_columns(cfg, model) | gflops_columns(cfg, model) | {"format": FORMAT}
        shared["setting"] = cfg.MODEL.ONNX.SETTING or Setting.from_config(cfg).name
        sheet = self._read()
        for result, evaluation in zip(results, evaluations, strict=True):
            row = {**result["settings"], **result, **result["environment"], **shared}
            row |= {"im/s": result["images_per_second"], "run": self._record(cfg, evaluation)}
            row["image set"] = _image_set(evaluation)
            sheet.append({key: row[key] for key in COLUMNS if key in row} | headline_scores(result))
        self._add_differing_keys(sheet)
        sheet.respell_numbers(COLUMNS)
        with replacing(self.path.resolve()) as scratch:
            scratch.write_bytes(sheet.to_bytes())

    def _read(self) -> Spreadsheet:
        if not (self.path.exists() and self.path.stat().st_size):
            return Spreadsheet(COLUMNS)
        try:
            sheet = Spreadsheet.read(self.path, "im/s")
        except InputError:
            sheet = Spreadsheet()
        if not {"L_M", "GFLOPs"} <= set(sheet.columns) or "speed-up q1" in sheet.columns:
            refuse_to_replace(self.path, "is not a table of this program's runs")
        return sheet

    def _record(self, cfg: CfgNode, evaluation: Evaluation) -> str:
        """Return the run's name, which no spreadsheet takes for a number."""
        config = {
            key: _as_cell(value)
            for key, value in flatten(cfg)
            if key not in _TOLD and not key.startswith(_TOLD_SECTIONS)
        }
        counts = resampling(len(evaluation.records))
        scores = {
            metric.name: metric.score(evaluation.tallies[metric.name], counts).tolist()
            for metric in evaluation.metrics()
        }
        run = f"run-{uuid.uuid4().hex[:8]}"
        record = {"format": FORMAT, "run": run, "config": config, "scores": scores}
        with self.path.with_suffix(".jsonl").open("a") as file:
            file.write("\n" + json.dumps(record))
        return run

    def _add_differing_keys(self, sheet: Spreadsheet) -> None:
        """Give each key in which any two runs differ a column, in the earlier rows too."""
        records = read_run_records(self.path)
        configs = {
            index: records[row["run"]]["config"]
            for index, row in enumerate(sheet.rows())
            if row.get("run") in records
        }
        for key, latest in configs[max(configs)].items():
            values = {index: config[key] for index, config in configs.items() if key in config}
            if key in sheet.columns or any(value != latest for value in values.values()):
                for index, value in values.items():
                    sheet.update(index, {key: value})


def _image_set(evaluation: Evaluation) -> str:
    """Tell apart datasets of one name and size. Resamples pair only in one order of the images."""
    files = [evaluation.records[index]["file_name"] for index in evaluation.by_image_id()]
    return f"set-{digest(repr([Path(file).stem for file in files]))[:8]}"


def _as_cell(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    text = json.dumps(value) if isinstance(value, list | tuple) else str(value)
    return f"hash {digest(text)[:8]}" if len(text) > LONGEST_VALUE else text or "none"
