"""JSON Lines, and JSON with a list of records, read one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bigbird_jax.config import DataConfig
from bigbird_jax.data.records import Record, matching
from bigbird_jax.data.text_file import TextFile
from bigbird_jax.errors import UserError

# Files that were joined with `cat` have byte-order marks between their records.
_SPACE = re.compile(r"[\s\ufeff]*")


def json_records(file: TextFile, config: DataConfig) -> Iterator[Record]:
    """Objects in a row, in a list, or in the one list of an object such as {"data": [...]}."""
    scanner, is_first = _Scanner(file), True
    while first := scanner.peek():
        if first == "[":
            yield from scanner.items()
            continue
        where, value = scanner.value()
        if is_first and not scanner.peek() and (rows := _rows_of_columns(value)):
            yield from ((f"{where}, record {i}", x) for i, x in enumerate(rows, 1))
            return
        is_first = False
        is_wrapper = isinstance(value, dict) and not matching("article", value, config)
        lists = [x for x in value.values() if isinstance(x, list)] if is_wrapper else []
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
            yield from ((f"{where}, record {i}", x) for i, x in enumerate(lists[0], 1))
        else:
            yield where, value


def _rows_of_columns(table: Any) -> list[dict[str, Any]]:
    """The records of a file that is one object of equally long columns, as pandas writes it."""
    if not isinstance(table, dict) or len(table) < 2:
        return []
    columns = [dict(enumerate(x)) if isinstance(x, list) else x for x in table.values()]
    if not all(isinstance(x, dict) and x.keys() == columns[0].keys() for x in columns):
        return []
    return [dict(zip(table, (x[key] for x in columns), strict=True)) for key in columns[0]]


class _Scanner:
    def __init__(self, file: TextFile) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[Record]:
        self._at += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() not in (",", "]"):
                raise self._not_json("a comma or ] should follow the record before", self._at)
            self._at += self.peek() == ","
        self._at += 1

    def value(self) -> tuple[str, Any]:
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

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling what is held keeps the time for a long record linear.
        if more := self._file.read(len(self._text) - self._at):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _not_json(self, reason: str, position: int) -> UserError:
        line = self._line + self._text.count("\n", self._at, position)
        start = f", in the record that starts on line {self._line}" if line > self._line else ""
        return UserError(f"{self._file.name}, line {line}: not JSON ({reason}){start}.")
