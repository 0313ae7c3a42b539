"""`token-adapter report`: the paper's table and plots, from a CSV file of ours."""

from __future__ import annotations

import argparse
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from token_adapter.cli.console import format_table
from token_adapter.io.writing import Outputs
from token_adapter.metrics.changes import BURST
from token_adapter.study.plot import plot_score
from token_adapter.study.rows import read_tables
from token_adapter.study.table import (
    format_latex,
    on_one_line,
    shown_scores,
    table_cells,
    table_notes,
)
from token_adapter.study.trial import Measurement

OBJECTS_LEGEND = f"""\
Objects that the unreduced model finds and a setting loses (-), and new ones (+). A burst is a photo
that gains over {BURST}, and half as many again as it had."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("csv", type=Path, help="a runs.csv, compare.csv or reproduce.csv")
    parser.add_argument(
        "--only",
        type=_column_and_value,
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="take the rows with this cell, such as images=5000; may be repeated",
    )
    parser.add_argument("--output", type=Path, default=Path("output/report"), metavar="FOLDER")


def _column_and_value(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must look like images=5000, got {text!r}")
    return column.strip(), value.strip()


def run(args: argparse.Namespace) -> None:
    tables = read_tables(args.csv, dict(args.only))
    with Outputs(args.output, [args.csv]) as outputs:
        print(write_report(outputs, "table", "plot", tables))
    print(f"Saved table.md, table.tex and a plot per score in {args.output}")


def write_report(
    outputs: Outputs,
    table_stem: str,
    plot_stem: str,
    tables: Mapping[str, Sequence[Measurement]],
    appendix: str = "",
) -> str:
    """Write each suite's table and plots, and return the Markdown, which ends in `appendix`."""
    plots = {
        (suite, score): plot_names(plot_stem, [score], suite)
        for suite, rows in tables.items()
        for score in shown_scores(rows)
    }
    current = [name for names in plots.values() for name in names]
    outputs.check(f"{table_stem}.md", f"{table_stem}.tex", *current)
    markdown = "\n".join(map(format_markdown, tables.values())) + appendix
    outputs.write_text(f"{table_stem}.md", markdown)
    latex = "\\par\\bigskip\n".join(map(format_latex, tables.values()))
    outputs.write_text(f"{table_stem}.tex", latex)
    earlier = {path.name for path in outputs.folder.glob(f"{plot_stem}.*.p[nd][gf]")}
    for name in outputs.written_files(*earlier - set(current)):
        outputs.remove(name)
    for (suite, score), names in plots.items():
        plot_score(tables[suite], score, outputs, names)
    return markdown


def plot_names(stem: str, scores: Iterable[str], suite: str = "") -> list[str]:
    return [
        ".".join(re.sub(r"\W+", "_", part) for part in (stem, suite, score, suffix) if part)
        for score in scores
        for suffix in ("png", "pdf")
    ]


def format_markdown(rows: Sequence[Measurement]) -> str:
    notes = re.sub(r"[\\<\[*`]", r"\\\g<0>", " ".join(table_notes(rows)))
    return f"{format_table(on_one_line(table_cells(rows)))}\n\n{textwrap.fill(notes, 100)}\n"


def format_objects(rows: Sequence[Measurement], class_names: Sequence[str]) -> str:
    """Return a table of the objects that each row changed, if the model finds objects."""
    shown, table = "-{} +{}".format, []
    for row in rows:
        if objects := row.objects:
            total = f"of {objects.found} objects at {objects.threshold:g}"
            cells = {"setting": row.name, total: shown(objects.lost, objects.gained)}
            cells["bursts"] = str(objects.bursts)
            cells |= {size: shown(*counts) for size, counts in objects.by_size.items()}
            classes = [
                f"{class_names[i]} {shown(*counts)}" for i, counts in objects.by_class.items()
            ]
            table.append(cells | {"most changed": ", ".join(classes[:3])})
    return f"\n{format_table(table)}\n\n{OBJECTS_LEGEND}\n" if table else ""
