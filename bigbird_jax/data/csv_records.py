"""CSV and TSV, with whatever delimiter the header shows, below any title."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Skipped
from bigbird_jax.data.records import Record, field_name, matching
from bigbird_jax.data.text_file import RECORD_LIMIT, TextFile
from bigbird_jax.errors import UserError

DELIMITERS = ",\t;|"
LINES_ABOVE_HEADER = 50


def csv_records(file: TextFile, config: DataConfig, notes: list[str]) -> Iterator[Record | Skipped]:
    """Each row below the header, by column name."""
    csv.field_size_limit(2 * RECORD_LIMIT)
    lines = enumerate(file.lines(), 1)
    delimiter, header = _find_header(file.name, lines, config, notes)
    for number, row in _rows(file.name, lines, delimiter, len(header)):
        if not any(cell.strip() for cell in row):
            continue
        where = f"{file.name}, line {number}"
        file.begin_record(number + 1 + sum(cell.count("\n") for cell in row))
        named = len(header) - len(list(itertools.takewhile(lambda x: not x, reversed(header))))
        if len(row) < named or any(cell.strip() for cell in row[named:]):
            raise UserError(
                f"{where}: the row has {len(row)} cells, and the header {named}. Put quotes around "
                f"text that holds {delimiter!r} or a line break, and remove other lines."
            )
        if [cell.strip(" \ufeff") for cell in row[:named]] == header[:named]:
            yield Skipped("repeating the header", where)
        else:
            yield where, dict(zip(header, row, strict=False))


def _find_header(
    name: str, lines: Iterator[tuple[int, str]], config: DataConfig, notes: list[str]
) -> tuple[str, list[str]]:
    above: list[tuple[str, list[str]]] = []
    for number, line in itertools.islice(lines, LINES_ABOVE_HEADER):
        where = f"{name}, line {number}"
        if re.search(r'(^|[,;\t|])"[^"]*\n', line) and line.count('"') % 2:
            # A quoted cell goes on over the line's end.
            for _, more in itertools.islice(lines, 5):
                line += more
                if not line.count('"') % 2:
                    break
        line = line.replace("\n", " ").rstrip(" ")
        ways = {
            d: [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True))
            ]
            for d in DELIMITERS
        }
        for delimiter, cells in ways.items():
            if matching("article", cells, config) and matching("summary", cells, config):
                for kind in ("article", "summary"):
                    field_name(kind, cells, config, where)
                if above:
                    notes.append(f"{where} is the header. The lines above it were passed over.")
                return delimiter, cells
        if line.strip(DELIMITERS + " \n"):
            above.append((where, max(ways.values(), key=len)))
    # No line has both names. The message is about the one that came nearest, or else the first.
    for where, cells in sorted(
        above, key=lambda x: (not matching("article", x[1], config), -len(x[1]))
    )[:1]:
        for kind in ("article", "summary"):
            field_name(kind, cells, config, where)
    raise UserError(f"{name} has no header that names its article and summary columns.")


def _rows(
    name: str, lines: Iterator[tuple[int, str]], delimiter: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    taken: list[tuple[int, str]] = []
    put_back: collections.deque[tuple[int, str]] = collections.deque()

    def take() -> str | None:
        numbered = put_back.popleft() if put_back else next(lines, None)
        if numbered is None:
            return None
        taken.append(numbered)
        return numbered[1]

    while True:
        taken.clear()
        reader = csv.reader(
            iter(take, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            row = next(reader, None)
        except csv.Error as error:
            # Much TSV is written with no quoting, so that a quote is just a character.
            number, row = taken[0][0], taken[0][1].rstrip("\n").split("\t")
            if delimiter != "\t" or len(row) != width:
                raise UserError(
                    f"{name}, line {number}: a quoted cell is not closed properly ({error}). "
                    'Inside quotes, write " as "".'
                ) from error
            put_back.extendleft(reversed(taken[1:]))
        else:
            if (
                delimiter == "\t"
                and len(taken) > 1
                and all(x.count("\t") + 1 == width for _, x in taken)
            ):
                raise UserError(
                    f"{name}, line {taken[0][0]}: the {len(taken)} lines from here could be one "
                    "quoted record, or a record each. Save the file as CSV or JSON Lines."
                )
        if row is None:
            return
        yield taken[0][0], row
