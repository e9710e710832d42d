"""Read the text of a plain file or a data set, piece by piece, so that only what is used is ever in memory."""

from __future__ import annotations

import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from moepatch.cli import rows
from moepatch.errors import OptionError

FORMATS = ("text", "jsonl", "json", "csv", "parquet")
_ALIASES = {"ndjson": "jsonl", "tsv": "csv", "pq": "parquet"}
_WORDS = ("content", "text", "value")
"""Where a message, or a part of one, keeps its words."""
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}

Chat = list[dict[str, Any]]
Piece = str | Chat
"""Text that follows on from the last piece, or one conversation whose messages have a `role` and a text `content`."""


def format_of(name: str) -> str:
    ending = os.path.splitext(name)[1][1:].lower()
    return ending if ending in FORMATS else _ALIASES.get(ending, "text")


def read(name: str, kind: str, column: str | None = None, encoding: str | None = None) -> Iterator[Piece]:
    """`name` is a file, or `-` for standard input. Its beginning is read at once, so that a bad file fails early."""
    if kind == "text" and column is not None:
        raise OptionError(f"{name!r} is read as plain text, which has no --column; name its --format, such as jsonl")
    pieces = _read(name, kind, column, encoding)
    return itertools.chain(list(itertools.islice(pieces, 2)), pieces)


def _read(name: str, kind: str, column: str | None, encoding: str | None) -> Iterator[Piece]:
    blank = True
    try:
        with open(0 if name == "-" else os.path.expanduser(name), "rb", closefd=name != "-") as file:
            for piece in _pieces(file, kind, column, encoding):
                blank = blank and isinstance(piece, str) and not piece.strip()
                yield piece
    except OSError as error:
        raise OptionError(f"cannot read {name!r}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise OptionError(
            f"{name!r} is not {encoding or 'utf-8'} text; if it is text, name its --encoding, such as cp1252"
        ) from error
    except rows.BadData as error:
        raise OptionError(f"cannot read {name!r} as {kind}: {error}") from error
    if blank:
        raise OptionError(f"{name!r} holds no text")


def _pieces(file: io.BufferedReader, kind: str, column: str | None, encoding: str | None) -> Iterator[Piece]:
    if kind == "parquet":
        return _of_cells(rows.parquet_cells(file, column))
    try:
        text = rows.Text(io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4))))
    except LookupError as error:
        raise OptionError(f"{encoding!r} is not a text encoding") from error
    if kind == "text":
        return text.chunks()
    return _of_cells({"jsonl": rows.jsonl_cells, "json": rows.json_cells, "csv": rows.csv_cells}[kind](text, column))


def _of_cells(cells: Iterable[rows.Cell]) -> Iterator[Piece]:
    """Empty cells are left out, and a line break parts the others."""
    between = ""
    for cell in cells:
        try:
            piece = _piece(cell)
        except (TypeError, ValueError, RecursionError) as error:
            raise rows.BadData(f"{cell.place}: column {cell.column!r} holds neither text nor chat: {error}") from error
        if piece and not (isinstance(piece, str) and piece.isspace()):
            if between:
                yield between
            yield piece
            between = "\n"


def _piece(cell: rows.Cell) -> Piece:
    value = cell.value
    if rows.plain_name(cell.column) == "messages" and isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)  # a table without nested cells holds its chats as JSON
    if isinstance(value, list) and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
        return [_message(item) for item in value]
    return _words(value)


def _message(item: dict[str, Any]) -> dict[str, Any]:
    role = rows.plain_name(str(item.get("role") or item.get("from")))
    # Parquet gives every message every key, where templates ask whether a key is there.
    filled = {key: value for key, value in item.items() if value is not None}
    return {**filled, "role": _SHAREGPT_ROLES.get(role, role), "content": _words(item)}


def _has_words(message: dict[str, Any]) -> bool:
    """A call of a tool, or a picture, has none."""
    if any(message.get(key) is not None for key in _WORDS):
        return True
    if not message.keys() & {"tool_calls", "function_call", "type", *_WORDS} and message.keys() != {"role"}:
        raise TypeError(f"found an object with no `content`, only {rows.listed(message)}")
    return False


def _words(value: Any) -> str:
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(_words, value)))
    if isinstance(value, dict) and all(str(key).isdecimal() for key in value):  # a column, as pandas' `to_json` has it
        return _words(list(value.values()))
    if isinstance(value, dict):
        return _words([value.get(key) for key in _WORDS]) if _has_words(value) else ""
    raise TypeError(f"found {value!r:.40}")
