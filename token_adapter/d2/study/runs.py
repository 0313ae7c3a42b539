"""`runs.csv`, to which every evaluation in a folder adds its row."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from token_adapter.d2.data.coco_json import Record
from token_adapter.d2.evaluation.scores import headline_scores
from token_adapter.d2.modeling.meta_arch import MetaArch
from token_adapter.d2.study.ablation import (
    OTHER_KEYS,
    SPAN_KEYS,
    protocol,
    published_gflops,
    setting_columns,
)
from token_adapter.io.writing import refuse_to_replace
from token_adapter.setting import Setting
from token_adapter.study.reports import csv_cell

RUNS, FORMAT = "runs.csv", 1
COLUMNS = [*SPAN_KEYS, *OTHER_KEYS, "box AP", "mask AP", "PQ", "mIoU", "prompted mIoU"]
COLUMNS += ["GFLOPs", "im/s", "GFLOPs of", "setting", "dataset", "images", "IMS_PER_BATCH"]
COLUMNS += ["WEIGHTS", "hardware", "format"]


class RunsFile:
    """It is only ever added to. So a spreadsheet may save it, with columns moved, added or cut."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / RUNS
        self._layout()

    def append(self, cfg: CfgNode, model: Any, results: Sequence[Record]) -> None:
        shared = setting_columns(cfg, model) | {"format": FORMAT}
        shared["setting"] = cfg.MODEL.ONNX.SETTING or Setting.from_config(cfg).name
        if isinstance(model, MetaArch) and not model.is_sealed:
            shared |= {"GFLOPs": published_gflops(cfg, model), "GFLOPs of": protocol(cfg)}
        (lead, delimiter, columns), text = self._layout(), io.StringIO()
        for own in results:
            row = {**own["settings"], **own, **own["environment"], **shared, **headline_scores(own)}
            row["im/s"] = own["images_per_second"]
            cells = [csv_cell(row.get(key)) if key in COLUMNS else None for key in columns]
            csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(cells)
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(lead + text.getvalue())

    def _layout(self) -> tuple[str, str, list[str]]:
        """Return what has to come before a new row, the delimiter and the columns."""
        if not (self.path.exists() and self.path.stat().st_size):
            return ",".join(COLUMNS) + "\n", ",", COLUMNS
        text = self.path.read_text("utf-8-sig", "replace")
        heading = text.partition("\n")[0]
        delimiter = max(",;\t", key=heading.count)
        columns = next(csv.reader([heading], delimiter=delimiter), [])
        if not {"L_M", "GFLOPs", "im/s"} <= {*columns}:
            refuse_to_replace(self.path, "is not a table of this program's runs")
        return "\n" * (not text.endswith("\n")), delimiter, columns
