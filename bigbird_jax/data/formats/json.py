"""JSON Lines, and JSON in the layouts that pandas and others write, read a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Skipped
from bigbird_jax.data.formats.streams import File, TextReader, open_text
from bigbird_jax.data.records import Record, malformed, matching
from bigbird_jax.runtime.errors import UserError

LINES = (".jsonl", ".ndjson")
WRAPPER_KEYS = ("data", "records", "rows", "items", "examples", "papers", "articles", "documents")
# Files that were joined with `cat` have byte-order marks between their records.
_SPACE = re.compile(r"[\s\ufeff]*")
_NEXT_LINE, _NEXT_OBJECT = re.compile(r"\n"), re.compile(r"\n(?=\ufeff?\{)")


class _NotJsonError(UserError):
    pass


def json_records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Record | Skipped]:
    """Objects in a row or in a list, or those that one object holds."""
    with open_text(file, config.encoding, notes) as text:
        scanner, is_first = _Scanner(text), True
        while first := scanner.peek():
            if first == "[" and (is_first or file.suffix not in LINES):
                yield from scanner.items()
                continue
            try:
                where, value = scanner.value()
            except _NotJsonError as error:
                yield malformed(str(error))
                scanner.skip_record()
                continue
            rows = _wrapped_records(value, config)
            if is_first and not rows and file.suffix not in LINES and not scanner.peek():
                rows = _table_rows(value, config, where, notes)
            is_first = False
            if rows:
                yield from ((f"{where}, record {i}", x) for i, x in enumerate(rows, 1))
            else:
                yield where, value


def _wrapped_records(value: Any, config: DataConfig) -> list[Any]:
    """The records of an object such as {"data": [...]}. A paper's bibliography is no such list."""
    if not isinstance(value, dict) or matching("article", value, config):
        return []
    lists = [k for k, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if len(lists) != 1:
        return []
    records = value[lists[0]]
    has_prose = any(isinstance(x, str) and " " in x for x in value.values())
    are_pairs = all(matching(kind, records[0], config) for kind in ("article", "summary"))
    # An object with a summary or prose of its own is one paper, and not a wrapper.
    is_paper = matching("summary", value, config) or (has_prose and not are_pairs)
    return records if lists[0].lower() in WRAPPER_KEYS or not is_paper else []


def _table_rows(table: Any, config: DataConfig, where: str, notes: list[str]) -> list[Any]:
    """The records of a file that is one table: pandas's split, index and columns layouts."""
    if not isinstance(table, dict) or not all(isinstance(x, list | dict) for x in table.values()):
        return []
    if {"columns", "data"} <= table.keys():
        names = list(map(str, table["columns"]))
        # A row of another length stays a list, and so counts as a malformed record.
        return [
            dict(zip(names, row, strict=True))
            if isinstance(row, list) and len(row) == len(names)
            else row
            for row in table["data"]
        ]
    if not matching("article", table, config):
        rows = list(table.values())
        are_records = rows and isinstance(rows[0], dict) and matching("article", rows[0], config)
        return rows if are_records else []
    columns = [dict(enumerate(x)) if isinstance(x, list) else x for x in table.values()]
    if len(columns) < 2 or any(x.keys() != columns[0].keys() for x in columns):
        return []
    if 0 in columns[0] and not matching("id", table, config):
        notes.append(
            f"{where}: the lists were read as the columns of {len(columns[0]):,} records. If they "
            "are the sentences of one, name the file .jsonl."
        )
    return [dict(zip(table, (x[key] for x in columns), strict=True)) for key in columns[0]]


class _Scanner:
    """Reads one JSON value after another, and holds little more of the file than one."""

    def __init__(self, file: TextReader) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[Record]:
        """The values of the list that starts here."""
        self._at += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() not in (",", "]"):
                raise self._not_json("a comma or ] should follow the record before", self._at)
            self._at += self.peek() == ","
        self._at += 1

    def value(self) -> Record:
        """The value that starts here, and where that is."""
        where = f"{self._file.name}, line {self._line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # An error this near the end of what has been read may be no error at all.
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_off and self._read_more()):
                    raise self._not_json(error.msg.removesuffix(" at"), error.pos) from error
            except (RecursionError, ValueError) as error:
                raise self._not_json("too deep a record, or too long a number", self._at) from error
        self._advance(end)
        self._file.begin_record(self._line)
        return where, value

    def skip_record(self) -> None:
        """Goes on to the next line, or to the next object if this one is laid out over many."""
        end = _NEXT_OBJECT if self._text.startswith("{\n", self._at) else _NEXT_LINE
        while not (found := end.search(self._text, self._at)) and self._read_more():
            pass
        self._advance(found.end() if found else len(self._text))
        self._file.begin_record(self._line)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling what is held keeps the time for a long record linear.
        if more := self._file.read(len(self._text) - self._at):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _not_json(self, reason: str, position: int) -> _NotJsonError:
        line = self._line + self._text.count("\n", self._at, position)
        start = f", in the record that starts on line {self._line}" if line > self._line else ""
        return _NotJsonError(f"{self._file.name}, line {line}: not JSON ({reason}){start}.")
