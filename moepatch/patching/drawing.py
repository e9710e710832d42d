"""Lay out a report's paragraphs and tables, for a terminal or as plain text."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TextIO

_NEVER_WRAP = 10**9


@dataclass(frozen=True)
class Table:
    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]


Section = Table | list[str]
"""A list is a paragraph's lines. A section without rows or lines is left out."""


def draw(sections: Iterable[Section], terminal: TextIO | None = None) -> str:
    """Tables are styled for `terminal` and fit its width. Without one, a row is one line with no escape codes."""
    drawn = (_table(part, terminal) if isinstance(part, Table) else map(printable, part) for part in sections)
    return "\n\n".join(filter(None, map("\n".join, drawn)))


def printable(text: str) -> str:
    """Reports quote the names of users' classes and files, which must not start a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _table(table: Table, terminal: TextIO | None) -> list[str]:
    # Every training process imports this module, and few of them print a table.
    import rich.box
    import rich.console
    import rich.table
    import rich.text

    if not table.rows:
        return []
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD if terminal else None, show_header=bool(table.header), show_edge=False, pad_edge=False
    )
    for heading in table.header or [""] * len(table.rows[0]):
        grid.add_column(heading, overflow="fold")
    for row in table.rows:
        grid.add_row(*(rich.text.Text(printable(cell)) for cell in row))  # rich would read markup and emoji in a str
    console = rich.console.Console(
        file=terminal or io.StringIO(),
        width=None if terminal else _NEVER_WRAP,
        force_terminal=bool(terminal),
        force_jupyter=False,
    )
    with console.capture() as captured:
        console.print(grid)
    return [line.rstrip() for line in captured.get().splitlines()]
