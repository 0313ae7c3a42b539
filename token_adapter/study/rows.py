"""A measurement as JSON, and to and from a row of `runs.csv`, `compare.csv` or `reproduce.csv`."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from token_adapter.errors import InputError
from token_adapter.io.spreadsheets import Spreadsheet, csv_bytes
from token_adapter.metrics.intervals import Change, Spread, paired_change
from token_adapter.setting import SMALLER_INPUT, UNREDUCED
from token_adapter.study.trial import Measurement

FORMAT = 2
SPAN_KEYS = ("METHOD", "STAGE", "L_B", "L_M", "L_A", "R_H", "R_W", "RP_H", "RP_W")
SIZE_KEYS = ("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
SPEED_UP = ("speed-up", "speed-up q1", "speed-up q3")
MOST_NAMED_KEYS = 4
_SCORE = re.compile(r"(box AP|mask AP|PQ|mIoU|prompted mIoU|feature error)(@\d+)?")
# The columns that tell datasets apart, and those that a setting's name leaves unsaid.
_DATASET = re.compile(r"dataset|images|image set|DATASETS\.TEST_FILES\.\w+")
_UNNAMED = re.compile(r"WEIGHTS|RP_[HW]|IMS_PER_BATCH|hardware|SEED|[A-Z_]+(\.\w+)+(?<!MORE_SPANS)")


def as_csv(measurements: Iterable[Measurement]) -> bytes:
    return csv_bytes(list(map(_as_row, measurements)))


def _as_row(measurement: Measurement) -> dict[str, Any]:
    row: dict[str, Any] = {"setting": measurement.name, "family": measurement.family}
    row |= {"ms": 1000 * measurement.seconds, "im/s": 1 / measurement.seconds}
    row |= zip(SPEED_UP, measurement.speed_up, strict=True)
    if objects := measurement.objects:
        row |= {"objects lost": objects.lost, "objects gained": objects.gained}
        row["bursts"] = objects.bursts
    for score, change in measurement.scores.items():
        row |= {score: change.score, **_change_cells(score, change)}
    row["control"] = measurement.control
    for score, change in measurement.over_control.items():
        row |= _change_cells(f"{score} over control", change)
    return row | {**measurement.columns, "images": measurement.images, "format": FORMAT}


def _change_cells(prefix: str, change: Change) -> dict[str, Any]:
    cells = {f"{prefix} {part}": getattr(change, part) for part in ("change", "low", "high")}
    within_noise = "unknown" if change.within_noise is None else change.within_noise
    return cells | {f"{prefix} within noise": within_noise}


def as_json(measurement: Measurement, class_names: Sequence[str]) -> dict[str, Any]:
    saved = {
        **measurement.details,
        "setting": measurement.name,
        "family": measurement.family,
        "images": measurement.images,
        "seconds": measurement.seconds,
        "speed_up": measurement.speed_up.median,
        "speed_up_quartiles": measurement.speed_up[1:],
        "scores": _changes_as_json(measurement.scores),
        "gflops": measurement.columns.get("GFLOPs"),
        "gflops_of": measurement.columns.get("GFLOPs of"),
        "control": measurement.control,
        "over_control": _changes_as_json(measurement.over_control),
    }
    if objects := measurement.objects:
        by_class = [
            {"name": class_names[index], "lost": lost, "gained": gained}
            for index, (lost, gained) in objects.by_class.items()
        ]
        by_size = {
            size: {"lost": lost, "gained": gained}
            for size, (lost, gained) in objects.by_size.items()
        }
        saved["objects"] = objects._asdict() | {"by_class": by_class, "by_size": by_size}
    return saved


def _changes_as_json(changes: Mapping[str, Change]) -> dict[str, Any]:
    return {
        score: change._asdict() | {"within_noise": change.within_noise}
        for score, change in changes.items()
    }


def read_run_records(csv_path: Path) -> dict[str, dict[str, Any]]:
    """Return the config and the resampled scores of each run, which lie beside `runs.csv`."""
    records = {}
    with suppress(FileNotFoundError):
        for line in csv_path.with_name("runs.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # cut off by an interruption
                record = json.loads(line)
                records[record["run"]] = record
    return records


def read_tables(path: Path, only: Mapping[str, str]) -> dict[str, list[Measurement]]:
    """Return the rows whose cells match `only`, baseline first, by suite. Most files have none."""
    sheet, suites = Spreadsheet.read(path, "im/s"), dict[str, list[Measurement]]()
    if unknown := only.keys() - set(sheet.columns):
        raise InputError(f"{path} has no column {min(unknown)}")
    for number, row in enumerate(sheet.rows(), start=len(sheet.title) + 2):
        is_wanted = all(row.get(column, "") == text for column, text in only.items())
        if is_wanted and row.keys() & {"setting", "L_M"}:  # a user's notes have neither
            try:
                suites.setdefault(row.get("suite", ""), []).append(_from_row(row, number))
            except InputError as error:
                raise InputError(f"{path}, row {number}: {error}") from None
    if not any(row.scores for rows in suites.values() for row in rows):
        wanted = " and ".join(f"{column} {text}" for column, text in only.items())
        raise InputError(f"{path} has no row with {wanted or 'a setting and a score'}")
    for rows in suites.values():
        _require_one_dataset(path, rows)
    if SPEED_UP[0] in sheet.columns:
        return {suite: _baseline_first(rows) for suite, rows in suites.items()}
    records = read_run_records(path)
    return {suite: _compare_runs(_baseline_first(rows), records) for suite, rows in suites.items()}


def number_in(row: Mapping[str, Any], column: str, default: float = math.nan) -> float:
    try:
        return default if row.get(column) is None else float(row[column])
    except ValueError:
        raise InputError(f"{column} must be a number, got {row[column]!r}") from None


def _from_row(row: Mapping[str, str], number: int) -> Measurement:
    if number_in(row, "format") > FORMAT:
        advice = "update Token Adapter or, if it is a row of totals, remove it"
        raise InputError(f"it has format {row['format']}: {advice}")
    if not 0 < number_in(row, "im/s", 1) < math.inf:
        raise InputError(f"im/s must be above 0, got {row['im/s']}")
    span = ", ".join(f"{key} {row[key]}" for key in SPAN_KEYS if key in row)
    name = row.get("setting") or (span if "METHOD" in row else UNREDUCED)
    family = SMALLER_INPUT if re.fullmatch(r"input x [\d.]+", name) else name
    scores = {
        score: Change(
            number_in(row, score),
            number_in(row, f"{score} change"),
            number_in(row, f"{score} low", -math.inf),
            number_in(row, f"{score} high", math.inf),
        )
        for score in filter(_SCORE.fullmatch, row)
    }
    return Measurement(
        name,
        row.get("family") or row.get("METHOD") or family,
        int(number_in(row, "images", 0)),
        1 / number_in(row, "im/s"),
        Spread(*(number_in(row, column) for column in SPEED_UP)),
        scores,
        columns={**row, "row": number},
    )


def _require_one_dataset(path: Path, rows: Sequence[Measurement]) -> None:
    for column in dict.fromkeys(column for row in rows for column in row.columns):
        values = list(dict.fromkeys(row.columns[column] for row in rows if column in row.columns))
        if _DATASET.fullmatch(column) and len(values) > 1:
            choice = shlex.quote(f"{column}={values[-1]}")
            raise InputError(
                f"{path} mixes datasets, whose scores do not compare: its column {column} has "
                f"{' and '.join(values)}. Choose one, as in --only {choice}"
            )


def _baseline_first(rows: Sequence[Measurement]) -> list[Measurement]:
    """The baseline is the first unreduced row, or else the first with all its tokens, or any.

    A run that resumed with no image left has no im/s, so another one is better.
    """
    baseline = min(
        rows,
        key=lambda row: (row.name != UNREDUCED, "METHOD" in row.columns, math.isnan(row.seconds)),
    )
    return [baseline, *(row for row in rows if row is not baseline)]


def _compare_runs(
    rows: Sequence[Measurement], records: Mapping[str, Mapping[str, Any]]
) -> list[Measurement]:
    """Give separate runs what a trial's rows have: changes, speed-ups and distinct names."""
    baseline, compared = rows[0], []
    before = records.get(baseline.columns.get("run", ""), {})
    names = [_full_name(row, rows) for row in rows]
    repeats = Counter(names)
    for row, name in zip(rows, names, strict=True):
        after, scores = records.get(row.columns.get("run", ""), {}), {}
        for score, change in row.scores.items():
            difference = change.score - number_in(baseline.columns, score)
            margin = math.inf
            if all(score in run.get("scores", ()) for run in (before, after)):
                resampled = (torch.tensor(run["scores"][score]) for run in (after, before))
                margin = paired_change(next(resampled), next(resampled), row.images).margin
            scores[score] = Change(
                change.score, difference, difference - margin, difference + margin
            )
        is_same_machine = row.columns.get("hardware") == baseline.columns.get("hardware")
        ratio = baseline.seconds / row.seconds if is_same_machine else math.nan
        family = name if row.family == UNREDUCED and name != UNREDUCED else row.family
        if repeats[name] > 1:
            name += f"; row {row.columns['row']}"
        speed = Spread(ratio, ratio, ratio)
        compared.append(row._replace(name=name, family=family, speed_up=speed, scores=scores))
    return compared


def usual_values(rows: Sequence[Measurement]) -> dict[str, str]:
    """Return the baseline's value of each key that differs between runs, but is in no name."""
    usual = {}
    for column in sorted({column for row in rows for column in row.columns}, reverse=True):
        values = [row.columns.get(column) for row in rows]
        if column in SPAN_KEYS:  # an unreduced row has none
            values = [value for value in values if value]
        if _UNNAMED.fullmatch(column) and len(set(values)) > 1:
            usual[column] = values[0] or "unknown"
    return usual


def _full_name(row: Measurement, rows: Sequence[Measurement]) -> str:
    differences = [
        f"{column.rpartition('.')[2]} {row.columns[column]}"
        for column, usual in usual_values(rows).items()
        if row.columns.get(column, usual) != usual
    ]
    if len(differences) > MOST_NAMED_KEYS:
        more = len(differences) - MOST_NAMED_KEYS + 1
        differences[-more:] = [f"{more} more keys"]
    return "; ".join([row.name, *differences])
