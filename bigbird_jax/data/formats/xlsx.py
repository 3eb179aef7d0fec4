"""Excel workbooks, read a row at a time. Their shared strings are held in memory."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Skipped
from bigbird_jax.data.formats.streams import File, check_unpacked_size, open_seekable, read_as
from bigbird_jax.data.formats.table import ROWS_ABOVE_HEADER, is_header, no_header, row_record
from bigbird_jax.data.records import Record

# Excel's own limits.
LONGEST_CELL, LAST_ROW = 32_767, 1_048_576


def xlsx_records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Record | Skipped]:
    """The rows of the first sheet that has a header."""
    import openpyxl

    with read_as("an Excel workbook", file), open_seekable(file) as stream:
        check_unpacked_size(file, sum(x.file_size for x in zipfile.ZipFile(stream).infolist()))
        # It warns of styles and extensions, which hold no text.
        with warnings.catch_warnings(action="ignore"):
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
        above = []
        for sheet in sheets:
            rows = _rows(sheet, file.name)
            for where, cells in itertools.islice(rows, ROWS_ABOVE_HEADER):
                header = [cell.strip() for cell in cells]
                if is_header(header, config, where):
                    if others := [x.title for x in sheets if x is not sheet]:
                        notes.append(f"Sheets of {file.name} not read: {', '.join(others)}.")
                    yield from _records(header, rows, notes)
                    return
                above.append((where, header))
        raise no_header(file.name, above, config)


def _rows(sheet: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    from openpyxl.utils.escape import unescape

    # Some programs write a size that leaves rows out.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.values, 1):
        if number > LAST_ROW:
            # The library would count through all the empty rows up to any number in the file.
            raise ValueError(f"it has a row beyond Excel's last, {LAST_ROW:,}")
        cells = ["" if cell is None else unescape(str(cell)) for cell in row]
        if any(cell.strip() for cell in cells):
            yield f"{name}, sheet {sheet.title}, row {number}", cells


def _records(
    header: list[str], rows: Iterator[tuple[str, list[str]]], notes: list[str]
) -> Iterator[Record | Skipped]:
    full = 0
    for where, cells in rows:
        full += LONGEST_CELL in map(len, cells)
        yield row_record(header, cells + [""] * (len(header) - len(cells)), where)
    if full:
        notes.append(
            f"Warning: {full:,} rows have a cell of {LONGEST_CELL:,} characters, where Excel cuts "
            "a text off. Save long articles as JSON Lines."
        )
