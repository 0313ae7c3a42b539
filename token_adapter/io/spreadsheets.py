"""CSV files, as we write them and as spreadsheets save them again."""

from __future__ import annotations

import codecs
import csv
import io
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from token_adapter.errors import InputError

_FORMULA_STARTS = ("=", "+", "-", "@")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")
_DECIMAL = re.compile(r"[-+]?\d+([.,])\d+([eE][-+]?\d+)?")


class Spreadsheet:
    """A CSV file's cells. Saving keeps its encoding, delimiter and decimal mark."""

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self.title: list[list[str]] = []  # what a user typed above the header
        self.columns, self.lines = list(columns), list[list[str]]()
        self.encoding, self.delimiter, self.decimal_mark = "utf-8", ",", "."

    @classmethod
    def read(cls, path: Path, column: str) -> Spreadsheet:
        """The header is the first line that has `column`."""
        sheet, contents = cls(), path.read_bytes()
        sheet.encoding = _encoding(contents)
        text = contents.decode(sheet.encoding, "surrogateescape")
        header = next((line for line in text.splitlines() if column in line), "")
        sheet.delimiter = max(",;\t", key=header.count)
        try:
            lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=sheet.delimiter))
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file: {error}") from error
        starts = [index for index, line in enumerate(lines) if column in map(str.strip, line)]
        if not starts:
            raise InputError(f"{path} is not a table of Token Adapter's: it has no column {column}")
        sheet.title, sheet.lines = lines[: starts[0]], lines[starts[0] + 1 :]
        sheet.columns = [name.strip() for name in lines[starts[0]]]
        cells = (cell.strip() for line in sheet.lines for cell in line)
        marks = {number[1] for cell in cells if (number := _DECIMAL.fullmatch(cell))}
        # Between commas, a user's "1,000" is no reason to change the mark.
        if marks == {","} or ("," in marks and sheet.delimiter != ","):
            sheet.decimal_mark = ","
        return sheet

    def rows(self) -> list[dict[str, str]]:
        """Return each line's cells that are not empty, with decimal points."""
        pairs = (zip(self.columns, map(self._text, line), strict=False) for line in self.lines)
        return [{column: text for column, text in line if text} for line in pairs]

    def append(self, row: Mapping[str, Any]) -> None:
        self.lines.append([])
        self.update(len(self.lines) - 1, row)

    def update(self, index: int, cells: Mapping[str, Any]) -> None:
        """A new column goes to the right of all that is there."""
        for column, value in cells.items():
            if column not in self.columns:
                self.columns += [""] * (max(map(len, self.lines)) - len(self.columns))
                self.columns.append(column)
            line = self.lines[index]
            line += [""] * (len(self.columns) - len(line))
            cell = _cell(value).encode(self.encoding, "backslashreplace").decode(self.encoding)
            line[self.columns.index(column)] = self._with_decimal_mark(cell)

    def respell_numbers(self, columns: Collection[str]) -> None:
        for line in self.lines:
            for index, (column, cell) in enumerate(zip(self.columns, line, strict=False)):
                if column in columns:
                    line[index] = self._with_decimal_mark(cell)

    def to_bytes(self) -> bytes:
        text = io.StringIO()
        lines = [line + [""] * (len(self.columns) - len(line)) for line in self.lines]
        writer = csv.writer(text, delimiter=self.delimiter, lineterminator="\n")
        writer.writerows([*self.title, map(_cell, self.columns), *lines])
        return text.getvalue().encode(self.encoding, "surrogateescape")

    def _with_decimal_mark(self, cell: str) -> str:
        return cell.replace(".", self.decimal_mark) if _DECIMAL.fullmatch(cell) else cell

    def _text(self, cell: str) -> str:
        cell = cell.strip()
        if _DECIMAL.fullmatch(cell):
            return cell.replace(self.decimal_mark, ".")
        return cell.removeprefix("'") if cell[1:].startswith(_FORMULA_STARTS) else cell


def _encoding(contents: bytes) -> str:
    """Excel saves with a byte order mark or, by default, in Windows' own encoding."""
    if contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        contents.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig" if contents.startswith(codecs.BOM_UTF8) else "utf-8"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    if isinstance(value, str):
        text = " ".join(value.splitlines())
        is_number = _NEGATIVE_NUMBER.fullmatch(text)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) and not is_number else text
    return "" if value is None else str(value)


def csv_bytes(rows: Sequence[Mapping[str, Any]]) -> bytes:
    sheet = Spreadsheet()
    for row in rows:
        sheet.append(row)
    return sheet.to_bytes()
