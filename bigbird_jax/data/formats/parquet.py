"""Parquet, read a few rows at a time."""

from collections.abc import Iterator

from bigbird_jax.config import DataConfig
from bigbird_jax.data.formats import streams
from bigbird_jax.data.formats.streams import CHUNK_BYTES, RECORD_LIMIT, File
from bigbird_jax.data.records import Record, used_fields


def parquet_records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Record]:
    """Each row's article, summary, id and title. Other columns are never read."""
    import pyarrow.parquet

    with streams.read_as("Parquet", file), streams.open_seekable(file) as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False)
        columns, number = used_fields(table.schema_arrow.names, config, file.name), 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            parts = (group.column(i) for i in range(group.num_columns))
            used = (part for part in parts if part.path_in_schema.split(".")[0] in columns)
            size = sum(part.total_uncompressed_size for part in used)
            # A character takes at most 4 bytes, so this tells without unpacking anything.
            if size > 4 * RECORD_LIMIT * max(group.num_rows, 1):
                raise streams.too_large(f"{file.name}, row {number + 1}")
            for batch in table.iter_batches(8, [index], columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{file.name}, row {number}", row
