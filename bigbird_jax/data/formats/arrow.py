"""Arrow streams, which the `datasets` library's `save_to_disk` writes, read a batch at a time."""

from collections.abc import Iterator

from bigbird_jax.config import DataConfig
from bigbird_jax.data.formats.streams import RECORD_LIMIT, File, open_seekable, read_as, too_large
from bigbird_jax.data.records import Record, used_fields


def arrow_records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Record]:
    """Each row's article, summary, id and title."""
    import pyarrow.ipc

    with read_as("an Arrow stream", file), open_seekable(file) as stream:
        # Arrow's file format, also called Feather, is a stream after 8 bytes.
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
        batches = pyarrow.ipc.open_stream(stream)
        columns = used_fields(batches.schema.names, config, file.name)
        rows = (x.select(columns).slice(i, 1) for x in batches for i in range(len(x)))
        for number, row in enumerate(rows, 1):
            if row.nbytes > 4 * RECORD_LIMIT:
                raise too_large(f"{file.name}, row {number}")
            yield f"{file.name}, row {number}", row.to_pylist()[0]
