"""Parquet, read a few rows at a time."""

import gzip
import tempfile
from collections.abc import Iterator
from typing import IO

from bigbird_jax.config import DataConfig
from bigbird_jax.data.records import USUAL_NAMES, Record, field_name
from bigbird_jax.data.text_file import PIECE, RECORD_LIMIT, too_large
from bigbird_jax.errors import UserError

# Text shrinks some 4 times under gzip, and Parquet, which is compressed already, far less.
LARGEST_GZIP_RATIO = 100


def parquet_records(stream: IO[bytes], name: str, config: DataConfig) -> Iterator[Record]:
    """Each row's article, summary, id and title. Other columns are never read."""
    if not isinstance(stream, gzip.GzipFile):
        yield from _rows(stream, name, config)
        return
    # Parquet is read from its end, and gzip only from its start.
    with tempfile.TemporaryFile() as plain:
        while piece := stream.read(PIECE):
            plain.write(piece)
            packed = stream.fileobj.tell() if stream.fileobj else 0
            if plain.tell() > RECORD_LIMIT + LARGEST_GZIP_RATIO * packed:
                raise too_large(name)
        yield from _rows(plain, name, config)


def _rows(stream: IO[bytes], name: str, config: DataConfig) -> Iterator[Record]:
    # Imported late: it is large, and a run's own process never needs it.
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=PIECE, pre_buffer=False)
        found = (field_name(kind, file.schema_arrow.names, config, name) for kind in USUAL_NAMES)
        columns = [column for column in dict.fromkeys(found) if column is not None]
        number = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            parts = (group.column(i) for i in range(group.num_columns))
            used = (part for part in parts if part.path_in_schema.split(".")[0] in columns)
            # A character takes at most 4 bytes, so this tells without unpacking anything.
            if sum(part.total_uncompressed_size for part in used) > 4 * RECORD_LIMIT * max(
                group.num_rows, 1
            ):
                raise too_large(f"{name}, row {number + 1}")
            for batch in file.iter_batches(8, [index], columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{name}, row {number}", row
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"Cannot read {name} as Parquet: {error}") from error
