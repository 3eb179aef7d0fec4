"""CSV and TSV, with whatever delimiter the header shows, below any title."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Skipped
from bigbird_jax.data.formats.streams import RECORD_LIMIT, File, open_text
from bigbird_jax.data.formats.table import ROWS_ABOVE_HEADER, is_header, no_header, row_record
from bigbird_jax.data.records import Record, malformed
from bigbird_jax.runtime.errors import UserError

DELIMITERS = ",\t;|"


def csv_records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Record | Skipped]:
    """Each row below the header, by column name."""
    csv.field_size_limit(2 * RECORD_LIMIT)
    with open_text(file, config.encoding, notes) as text:
        lines = enumerate(text.lines(), 1)
        delimiter, header = _find_header(file.name, lines, config, notes)
        for number, row in _rows(file.name, lines, delimiter, len(header)):
            where = f"{file.name}, line {number}"
            if isinstance(row, csv.Error):
                yield malformed(
                    f"{where}: a quoted cell is not closed properly ({row}). "
                    'Inside quotes, write " as "".'
                )
            elif any(cell.strip() for cell in row):
                text.begin_record(number + 1 + sum(cell.count("\n") for cell in row))
                yield row_record(header, row, where)


def _find_header(
    name: str, lines: Iterator[tuple[int, str]], config: DataConfig, notes: list[str]
) -> tuple[str, list[str]]:
    """The delimiter and the columns' names. It reads `lines` up to the header's end."""
    above: list[tuple[str, list[str]]] = []
    for number, line in itertools.islice(lines, ROWS_ABOVE_HEADER):
        where = f"{name}, line {number}"
        if re.search(r'(^|[,;\t|])"[^"]*\n', line) and line.count('"') % 2:
            # A quoted cell goes on over the line's end.
            for _, more in itertools.islice(lines, 5):
                line += more
                if not line.count('"') % 2:
                    break
        line = line.replace("\n", " ").rstrip(" ")
        cells_by_delimiter = {delimiter: _cells(line, delimiter) for delimiter in DELIMITERS}
        for delimiter, cells in cells_by_delimiter.items():
            if is_header(cells, config, where):
                if above:
                    notes.append(f"{where} is the header. The lines above it were passed over.")
                return delimiter, cells
        if line.strip(DELIMITERS + " \n"):
            above.append((where, max(cells_by_delimiter.values(), key=len)))
    raise no_header(name, above, config)


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _rows(
    name: str, lines: Iterator[tuple[int, str]], delimiter: str, width: int
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row, or why its line starts none, with the number of that line."""
    row: list[str] | csv.Error | None
    taken: list[tuple[int, str]] = []
    put_back: collections.deque[tuple[int, str]] = collections.deque()

    def take() -> Iterator[str]:
        while numbered := (put_back.popleft() if put_back else next(lines, None)):
            taken.append(numbered)
            yield numbered[1]

    def is_tsv_row(line: str) -> bool:
        """Much TSV is written with no quoting, so that a quote is just a character."""
        return delimiter == "\t" and line.count("\t") + 1 == width

    while True:
        taken.clear()
        reader = csv.reader(take(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            row = next(reader, None)
        except csv.Error as error:
            _, first_line = taken[0]
            row = first_line.rstrip("\n").split("\t") if is_tsv_row(first_line) else error
            put_back.extendleft(reversed(taken[1:]))
        else:
            if len(taken) > 1 and all(is_tsv_row(line) for _, line in taken):
                raise UserError(
                    f"{name}, line {taken[0][0]}: the {len(taken)} lines from here could be one "
                    "quoted record, or a record each. Save the file as CSV or JSON Lines."
                )
        if row is None:
            return
        yield taken[0][0], row
