"""What CSV files and workbooks share: a header below any title, and rows under its names."""

from collections.abc import Sequence

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Skipped
from bigbird_jax.data.records import Record, malformed, matching, used_fields
from bigbird_jax.runtime.errors import UserError

ROWS_ABOVE_HEADER = 50


def is_header(cells: Sequence[str], config: DataConfig, where: str) -> bool:
    """Whether the cells name an article and a summary. Raises `UserError` if they name two."""
    found = all(matching(kind, cells, config) for kind in ("article", "summary"))
    return found and bool(used_fields(cells, config, where))


def no_header(name: str, rows: Sequence[tuple[str, list[str]]], config: DataConfig) -> UserError:
    """The refusal of a table. It speaks of the row that came nearest to being a header."""
    nearest = sorted(rows, key=lambda x: (not matching("article", x[1], config), -len(x[1])))
    try:
        for where, cells in nearest[:1]:
            used_fields(cells, config, where)
    except UserError as error:
        return error
    return UserError(f"{name} has no header that names its article and summary columns.")


def row_record(header: list[str], row: list[str], where: str) -> Record | Skipped:
    """The row by column name. Empty cells at the header's end name no column."""
    width = max(i for i, name in enumerate(header, 1) if name)
    if len(row) < width or any(cell.strip() for cell in row[width:]):
        return malformed(
            f"{where}: the row has {len(row)} cells, and the header {width}. In CSV, put quotes "
            "around text that holds the delimiter or a line break."
        )
    if [cell.strip(" \ufeff") for cell in row[:width]] == header[:width]:
        return Skipped("repeating the header", where)
    return where, dict(zip(header, row, strict=False))
