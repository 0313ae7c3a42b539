"""The paper's table: its cells and its notes, and both as LaTeX."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from token_adapter.metrics.features import FEATURE_ERROR
from token_adapter.metrics.intervals import FEWEST_IMAGES, Change
from token_adapter.study.rows import SIZE_KEYS, SPEED_UP, number_in, usual_values
from token_adapter.study.trial import Measurement

Cell = tuple[str, ...]  # a value or a heading, and then its small print
NAME_WIDTH = 31  # characters in a line of LaTeX

_ESCAPES = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"$\sim$", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
)
_SYMBOLS = {
    r"-(?=-)": "-{}",  # no dash
    r"\+/-": r"$\\pm$",
    r"(?<!\S)-(?=\d)": "$-$",
    r"(?<!\S)x(?= \d)": r"$\\times$",
    r"(?<!\S)L\\_([bm])(?!\S)": r"$L_\1$",
}


def shown_scores(rows: Sequence[Measurement]) -> list[str]:
    """Feature error ranks methods wrongly, so it is shown only where there is no task's score."""
    scores = dict.fromkeys(score for row in rows for score in row.scores)
    return [score for score in scores if score not in (FEATURE_ERROR, "agreement")] or [*scores]


def table_cells(rows: Sequence[Measurement]) -> list[dict[Cell, Cell]]:
    """The first row is the baseline."""
    baseline, scores, table = rows[0], shown_scores(rows), []
    for row in rows:
        cells: dict[Cell, Cell] = {("setting",): (row.name,)}
        for score in scores:
            change = row.scores.get(score)
            cell = [_figure(change.score if change else math.nan)]
            if change and row is not baseline and not math.isnan(change.change):
                cell.append(show_change(change))
            cells[score,] = (*cell, *_published(row, f"published {score}"))
        if "GFLOPs" in row.columns and not _is_counted_at_another_size(row, baseline):
            counted = row.columns.get("GFLOPs of") or row.columns.get("timed") or "the first image"
            cells["GFLOPs", counted.removeprefix("the ")] = (
                _figure(number_in(row.columns, "GFLOPs")),
            )
        timed = row.columns.get("im/s of") or row.columns.get("timed")
        timed = timed or ("the model" if "ms" in row.columns else "the evaluation")
        speed = (_figure(1 / row.seconds), *_published(row, "published im/s"))
        cells["im/s", timed.removeprefix("the ")] = speed
        median, low, high = row.speed_up
        quartiles = [f"{low:.2f} to {high:.2f}"] if low < high else []
        cells["speed-up",] = (_figure(median), *quartiles)
        if "ratio" in row.columns:
            ratio = _figure(number_in(row.columns, "ratio"))
            cells["ratio",] = (ratio, *_published(row, "paper's ratio"))
        table.append(cells)
    headings = dict.fromkeys(heading for cells in table for heading in cells)
    return [{heading: cells.get(heading, ("-",)) for heading in headings} for cells in table]


def show_change(change: Change) -> str:
    if math.isnan(change.change):
        return "-"
    value = f"{change.change + 0:+.2f}"  # adding 0 makes -0.0 positive
    if change.within_noise is None:
        return f"{value} ?"
    return f"{value} +/-{change.margin:.2f}{' ~' if change.within_noise else ''}"


def wrap_name(name: str, width: int) -> list[str]:
    """Break a setting's name into lines, after its commas and semicolons."""
    unbreakable = re.sub(r"(?<![,;]) ", "\N{NO-BREAK SPACE}", name)
    return textwrap.wrap(unbreakable, width, break_on_hyphens=False)


def _figure(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}"


def _published(row: Measurement, column: str) -> list[str]:
    value = number_in(row.columns, column)
    return [] if math.isnan(value) else [f"published {round(value, 2):g}"]


def _is_counted_at_another_size(row: Measurement, baseline: Measurement) -> bool:
    """MaskDINO is counted at one size, which would hide a row's other test size."""
    sizes = [(row.columns.get(key), baseline.columns.get(key)) for key in SIZE_KEYS]
    is_resized = any(size and usual and size != usual for size, usual in sizes)
    return is_resized and row.columns.get("GFLOPs of") == baseline.columns.get("GFLOPs of")


def table_notes(rows: Sequence[Measurement]) -> list[str]:
    """Say what was measured, and explain the marks that occur."""
    baseline, table = rows[0], table_cells(rows)
    small_print = " ".join(text for cells in table for cell in cells.values() for text in cell[1:])
    data = baseline.columns.get("dataset"), f"{baseline.images} images" if baseline.images else ""
    facts = ", ".join(filter(None, [*data, baseline.columns.get("hardware")]))
    notes = [f"{facts}."] if facts else []
    are_separate_runs = "row" in baseline.columns and SPEED_UP[0] not in baseline.columns
    if are_separate_runs and (usual := usual_values(rows)):
        values = "; ".join(f"{key.rpartition('.')[2]} {value}" for key, value in usual.items())
        notes.append(f"Unless a row says otherwise: {textwrap.shorten(values, 300)}.")
    legend = {
        "+/-": "A score has its change from the first row, and that change's 95% interval "
        "(paired bootstrap over images).",
        "~": "~ marks a change inside its interval.",
        "?": f"? marks a change with no interval: there are fewer than {FEWEST_IMAGES} images "
        "or objects, or the runs kept no resamples.",
        " to ": "A speed-up is the median over images, with its quartiles.",
        "published": "Published figures are of the whole validation set, on other hardware.",
    }
    notes += [text for mark, text in legend.items() if mark in small_print]
    if len(rows) > 1 and " to " not in small_print:
        notes.append("A speed-up is a single ratio of times, over the first row.")
    if any(math.isnan(row.speed_up.median) for row in rows):
        notes.append("A speed-up, and a point in the plots, need both rows' im/s on one machine.")
    if ("ratio",) in table[0]:
        notes.append("A ratio is of im/s, over the paper's slowest row: it gives none unreduced.")
    counted = [row for row in rows if "GFLOPs" in row.columns]
    if any(number_in(row.columns, "SCALE_TEST", 1) != 1 for row in counted):
        notes.append("GFLOPs are counted at the heading's size times a row's input scale.")
    if any(_is_counted_at_another_size(row, baseline) for row in counted):
        notes.append("A row with another test size has no GFLOPs, as that count would not show it.")
    return notes


def on_one_line(table: Sequence[Mapping[Cell, Cell]]) -> list[dict[str, str]]:
    """Put the small print in brackets, for Markdown and the terminal."""

    def joined(cell: Cell) -> str:
        return f"{cell[0]} ({'; '.join(cell[1:])})" if cell[1:] else cell[0]

    return [{joined(heading): joined(cell) for heading, cell in row.items()} for row in table]


def format_latex(rows: Sequence[Measurement]) -> str:
    """Return a box as wide as the line, for a `table` environment."""
    table = table_cells(rows)
    body = "\\addlinespace[2pt]\n".join(_latex_row(cells.values()) for cells in table)
    return (
        "% Needs the packages booktabs and graphicx.\n"
        "\\begin{minipage}{\\linewidth}\n\\centering\\setlength{\\tabcolsep}{4pt}\n"
        "\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n"
        f"\\begin{{tabular}}{{@{{}}l{'r' * (len(table[0]) - 1)}@{{}}}}\n"
        f"\\toprule\n{_latex_row(table[0])}\\midrule\n{body}\\bottomrule\n"
        "\\end{tabular}}\n\\par\\smallskip\\raggedright\\scriptsize\n"
        f"{_latex(' '.join(table_notes(rows)))}\\par\n\\end{{minipage}}\n"
    )


def _latex_row(cells: Iterable[Cell]) -> str:
    """The small print, and the rest of a long name, go on further lines."""
    (name,), *others = cells
    columns = [list(map(_latex, wrap_name(name, NAME_WIDTH)))]
    for value, *small_print in others:
        parts = (part for text in small_print for part in re.split(r"(?<= at) ", text))
        columns.append([_latex(value), *(f"{{\\scriptsize {_latex(part)}}}" for part in parts)])
    lines = (" & ".join(line) for line in zip_longest(*columns, fillvalue=""))
    return " \\\\[-2pt]\n".join(lines) + " \\\\\n"


def _latex(text: str) -> str:
    text = " ".join(text.split()).translate(_ESCAPES)
    for pattern, symbol in _SYMBOLS.items():
        text = re.sub(pattern, symbol, text)
    return text
