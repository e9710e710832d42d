"""Find the column of text in a JSON Lines, JSON, CSV or Parquet file, and give its cells one by one."""

from __future__ import annotations

import csv
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from moepatch.errors import OptionError

MOST_CHARACTERS = 2**24
"""In one row, which its parser must hold whole."""
_CHUNK = 2**14
_MOST_DEPTH = 100
_COLUMNS = ("text", "messages")
_DELIMITERS = ",;\t|"
_HEADER_LINES = 20
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_ROWS_TO_FIND_COLUMN = 1000


class BadData(Exception):
    """Says what is wrong and where; the caller adds the file's name."""


class Cell(NamedTuple):
    place: str
    column: str
    value: Any


class Text:
    """Decoded text that refuses a row past the limit before it is all in memory."""

    def __init__(self, file: io.TextIOWrapper) -> None:
        self._file, self._in_row = file, 0

    def chunks(self) -> Iterator[str]:
        """For plain text, which has no rows and no limit."""
        return map(_clean, iter(lambda: self._file.read(_CHUNK), ""))

    def lines(self) -> Iterator[str]:
        return map(self._count, iter(lambda: self._file.readline(MOST_CHARACTERS + 1), ""))

    def read(self, size: int) -> bytes:
        """As ijson reads: in UTF-8."""
        return self._count(self._file.read(size)).encode()

    def end_row(self) -> None:
        self._in_row = 0

    def _count(self, text: str) -> str:
        self._in_row += len(text)
        if self._in_row > MOST_CHARACTERS:
            raise BadData(f"a row is longer than the limit of {MOST_CHARACTERS:,} characters")
        return _clean(text)


def _clean(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("binary data")
    return text.replace("\ufeff", "")  # files that were joined have one at each seam


def jsonl_cells(text: Text, column: str | None) -> Iterator[Cell]:
    def objects() -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(text.lines(), 1):
            text.end_row()
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line.strip(), strict=False)
            except (ValueError, RecursionError) as error:
                hint = "; if rows span lines, give --format json" if line.strip() in ("[", "{", "[{") else ""
                raise BadData(f"line {number} is not JSON: {getattr(error, 'msg', error)}{hint}") from error

    return _of_objects(objects(), column)


def json_cells(text: Text, column: str | None) -> Iterator[Cell]:
    """The rows are the items of a list, or objects that follow each other: many a `.json` file is JSON Lines."""
    ijson = _library("ijson", "JSON")

    def objects() -> Iterator[tuple[str, Any]]:
        number = 0
        try:
            events = ijson.basic_parse(text, multiple_values=True)
            first = next(events)
            prefix = "item" if first[0] == "start_array" else ""
            for number, row in enumerate(
                ijson.items(ijson.parse(_shallow(itertools.chain([first], events))), prefix), 1
            ):
                text.end_row()
                yield f"row {number}", row
        except UnicodeDecodeError as error:
            if not _SURROGATE.match(error.object, error.start):  # then it is the file's bytes that are at fault
                raise
            raise BadData(
                "a string holds half of a surrogate pair, such as \\udc00; remove it, or use JSON Lines"
            ) from error
        except ijson.JSONError as error:
            raise BadData(f"row {number + 1} is not JSON: {str(error).splitlines()[0]}") from error

    return _of_objects(objects(), column)


def _shallow(events: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """ijson keeps the path to each level, which takes memory by the square of the depth."""
    depth = 0
    for event in events:
        depth += event[0].startswith("start_") - event[0].startswith("end_")
        if depth > _MOST_DEPTH:
            raise BadData(f"it is nested deeper than the limit of {_MOST_DEPTH} levels")
        yield event


def _of_objects(objects: Iterable[tuple[str, Any]], column: str | None) -> Iterator[Cell]:
    """A row without the column is an empty cell, as long as some row has it."""
    found, others = False, dict[str, None]()
    for number, (place, row) in enumerate(objects, 1):
        if row is None:
            continue
        if not isinstance(row, dict):  # a bare string, or a bare chat
            if column is not None:
                raise BadData(f"{place} is not an object, so it has no column {column!r}")
            row = {"text": row}
        # Arrow writes a null for the column that a row does not use.
        name = _choose([name for name in row if row[name] is not None], column) or _choose(list(row), column)
        if name is not None:
            found = True
            yield Cell(place, name, row[name])
        elif not found:
            others.update(dict.fromkeys(row))
            if number >= _ROWS_TO_FIND_COLUMN:
                break
    if others and not found:
        raise BadData(f"it {_lacks(list(others), column)}")


def csv_cells(text: Text, column: str | None) -> Iterator[Cell]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    lines, head = text.lines(), []
    for line in itertools.islice(lines, _HEADER_LINES):
        head.append(line)
        if header := _header(head, column):
            break
    else:
        if not any(line.strip() for line in head):
            return
        splits = (cells for delimiter in _DELIMITERS for cells in _split(head, delimiter)[:3])
        raise BadData(f"its header {_lacks(max(splits, key=_filled), column)}")
    names, name, delimiter = header
    padded = len(names) > 1 and all(other.startswith(" ") for other in names[1:])
    # With one column, nothing tells which delimiter its writer would have quoted, so none parts a line.
    table = csv.reader(lines, delimiter=delimiter if names[1:] else "\x1f", skipinitialspace=padded, strict=True)
    at, place = names.index(name), f"line {len(head) + 1}"
    try:
        for cells in table:
            text.end_row()
            if _filled(cells[len(names) :]):
                raise BadData(f"{place} has more cells than the header; put text with a {delimiter!r} in quotes")
            if at < len(cells) and (cells != names or len(names) == 1):  # files that were joined repeat their header
                yield Cell(place, name, cells[at])
            place = f"line {len(head) + table.line_num + 1}"
    except csv.Error as error:
        raise BadData(f"the row at {place} has a stray or unclosed quote ({error})") from error


def _header(head: list[str], column: str | None) -> tuple[list[str], str, str] | None:
    """The last line's cells, the column and the delimiter, if that line is the header.

    A title above the header fills fewer cells, or one cell before a blank line. That tells a header from a row that
    says "text". Comments and Excel's `sep=` line do not count.
    """
    for delimiter in _DELIMITERS:
        *above, names = _split(head, delimiter)
        name = _choose(names, column)
        widths = [_filled(cells) for cells in above if not "".join(cells).startswith(("#", "sep="))]
        if name is not None and (max(widths, default=0) < _filled(names) or (max(widths), widths[-1]) == (1, 0)):
            return names, name, delimiter
    return None


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=delimiter))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def parquet_cells(file: io.BufferedReader, column: str | None) -> Iterator[Cell]:
    arrow, parquet = _library("pyarrow", "Parquet"), _library("pyarrow.parquet", "Parquet")
    if not file.seekable():
        raise BadData("its index is at its end, so it must be a file and not a pipe")
    try:
        # Without a buffer's size, Arrow reads a row group's whole column at once.
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = table.schema_arrow.names
        name = _choose(names, column)
        if name is None:
            raise BadData(f"it {_lacks(names, column)}")
        batches = table.iter_batches(batch_size=8, columns=[name], use_threads=False)
        for number, value in enumerate((value for batch in batches for value in batch.column(0)), 1):
            yield Cell(f"row {number}", name, value.as_py())
    except (arrow.ArrowException, OSError) as error:
        raise BadData(" ".join(str(error).split())) from error


def _choose(names: Sequence[str], column: str | None) -> str | None:
    for wanted in _COLUMNS if column is None else (column,):
        alike = [name for name in names if plain_name(name) == plain_name(wanted)]
        found = [name for name in alike if name == wanted] or alike
        if len(found) > 1:
            raise BadData(f"{len(found)} columns are named {wanted!r}")
        if found:
            return found[0]
    return None


def plain_name(name: str) -> str:
    return name.strip().strip("'\"").casefold()


def _lacks(names: Sequence[str], column: str | None) -> str:
    wanted = "'text' or 'messages'" if column is None else repr(column)
    return f"has no column {wanted}, only {listed(names)}; name one with --column, or give --format text"


def listed(names: Iterable[str]) -> str:
    shown = [repr(name.strip()[:40]) for name in itertools.islice(names, 13)]
    return ", ".join(shown[:12]) + " and more" * (len(shown) > 12)


def _library(module: str, kind: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OptionError(f"reading {kind} needs {module}: pip install 'moepatch[plots]'") from error
