"""A trial's results as JSON, as table rows and as CSV."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from token_adapter.metrics.changes import BURST, ObjectChanges
from token_adapter.metrics.intervals import FEWEST_IMAGES, Change, Spread
from token_adapter.study.trial import Result

LEGEND = (
    "A score is followed by its change and that change's 95% interval (paired bootstrap over "
    "images);\n~ marks a change inside its interval, and ? one from fewer than "
    f"{FEWEST_IMAGES} images or objects. A speed-up is the median\nover images, with its quartiles."
)


OBJECTS_LEGEND = (
    "Objects that the unreduced model finds and a setting loses (-), and new ones (+). A burst is "
    f"a photo\nthat gains over {BURST}, and half as many again as it had."
)
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_LATEX_NAMES = {f"L_{part.upper()}": f"$L_{part}$" for part in "bma"}
_LATEX_NAMES |= {f"R_{side.upper()}": f"$r_{side}$" for side in "hw"}
_LATEX_NAMES |= {f"RP_{side.upper()}": f"$rp_{side}$" for side in "hw"}
_LATEX_NAMES |= {key: key.title() for key in ("METHOD", "STAGE", "PRECISION")}


def as_json(result: Result) -> dict[str, Any]:
    return {
        "setting": result.name,
        "family": result.family,
        "seconds": result.seconds,
        "speed_up": result.speed_up.median,
        "speed_up_quartiles": list(result.speed_up[1:]),
        "scores": changes_as_json(result.scores),
    }


def objects_as_json(objects: ObjectChanges | None, names: Sequence[str]) -> dict[str, Any]:
    """`names` are the classes'."""
    if objects is None:
        return {}
    by_class = [
        {"name": names[k], "lost": a, "gained": b} for k, (a, b) in objects.by_class.items()
    ]
    by_size = {size: {"lost": a, "gained": b} for size, (a, b) in objects.by_size.items()}
    return {"objects": objects._asdict() | {"by_class": by_class, "by_size": by_size}}


def object_rows(results: Sequence[Result], names: Sequence[str]) -> list[dict[str, Any]]:
    """One row for each result with objects. `-2 +1` is two lost and one gained."""

    def shown(counts: tuple[int, int]) -> str:
        return "-{} +{}".format(*counts)

    return [
        {
            "setting": result.name,
            f"of {own.found} objects at {own.threshold:g}": shown((own.lost, own.gained)),
            "bursts": own.bursts,
            **{size: shown(counts) for size, counts in own.by_size.items()},
            "most changed": ", ".join(
                f"{names[k]} {shown(v)}" for k, v in [*own.by_class.items()][:3]
            ),
        }
        for result in results
        if (own := result.objects)
    ]


def changes_as_json(changes: Mapping[str, Change]) -> dict[str, Any]:
    return {
        name: one._asdict() | {"within_noise": one.within_noise} for name, one in changes.items()
    }


def show_change(change: Change, sign: int = 1) -> str:
    if math.isnan(change.change):
        return "-"
    value = f"{sign * change.change + 0:+.2f}"
    if not math.isfinite(change.margin):
        return f"{value} ?"
    return f"{value} +/-{change.margin:.2f}" + " ~" * change.within_noise


def show_score(change: Change, is_reference: bool = False) -> str:
    if math.isnan(change.score):
        return "-"
    return f"{change.score:.2f}" + ("" if is_reference else f" ({show_change(change)})")


def show_spread(spread: Spread) -> str:
    if spread.low == spread.high:
        return f"{spread.median:.2f}"
    return "{:.2f} ({:.2f} to {:.2f})".format(*spread)


def table_rows(results: Sequence[Result], metrics: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The first result is the reference. `metrics` are the columns; by default, all."""
    return [
        {
            "setting": result.name,
            "ms": round(1000 * result.seconds),
            "speed-up": show_spread(result.speed_up),
            **{n: show_score(result.scores[n], not index) for n in metrics or result.scores},
        }
        for index, result in enumerate(results)
    ]


def csv_row(result: Result) -> dict[str, Any]:
    row = {"setting": result.name, "family": result.family, "ms": 1000 * result.seconds}
    row |= zip(("speed-up", "speed-up q1", "speed-up q3"), result.speed_up, strict=True)
    if own := result.objects:
        row |= {"objects lost": own.lost, "objects gained": own.gained, "bursts": own.bursts}
    return row | csv_changes(result.scores)


def csv_changes(changes: Mapping[str, Change], suffix: str = "") -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, one in changes.items():
        values = {"change": one.change, "low": one.low, "high": one.high}
        row |= {} if suffix else {name: one.score}
        row |= {f"{name}{suffix} {key}": value for key, value in values.items()}
        row[f"{name}{suffix} within noise"] = one.within_noise
    return row


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text, columns = io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    lines: list[Sequence[Any]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(csv_cell, line) for line in lines)
    return text.getvalue()


def csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        value = " ".join(value.splitlines())
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return value


def format_latex(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a `tabular` for the booktabs package."""
    from tabulate import tabulate  # not a dependency of the library itself

    def cell(value: Any) -> Any:
        return " ".join(value.splitlines()).translate(_LATEX) if isinstance(value, str) else value

    cells = [{_LATEX_NAMES.get(key) or cell(key): cell(row[key]) for key in row} for row in rows]
    texts = [at for at, key in enumerate(cells[0]) if any(isinstance(r[key], str) for r in cells)]
    table = tabulate(cells, "keys", "latex_raw", ".2f", missingval="--", disable_numparse=texts)
    for rule in ("toprule", "midrule", "bottomrule"):
        table = table.replace("\\hline", f"\\{rule}", 1)
    return table + "\n"
