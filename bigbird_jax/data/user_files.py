"""A user's corpus: one file, or a folder or an archive of files."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bigbird_jax.config import DataConfig
from bigbird_jax.data import layouts
from bigbird_jax.data.articles import document_text
from bigbird_jax.data.documents import Document, Reader, Skipped, Source
from bigbird_jax.data.formats import archives
from bigbird_jax.data.formats.arrow import arrow_records
from bigbird_jax.data.formats.csv import csv_records
from bigbird_jax.data.formats.json import json_records
from bigbird_jax.data.formats.parquet import parquet_records
from bigbird_jax.data.formats.streams import File, TooLargeError, first_bytes, on_disk
from bigbird_jax.data.formats.xlsx import xlsx_records
from bigbird_jax.data.layouts import Pair
from bigbird_jax.data.records import Record, malformed, to_documents
from bigbird_jax.runtime.errors import UserError

BY_FIRST_BYTES = {
    b"PAR1": parquet_records,
    b"\xff" * 4: arrow_records,
    b"ARROW1": arrow_records,
    b"PK\x03\x04": xlsx_records,
}
NOT_TABLES = re.compile(rb"%PDF|\{\\rtf|\xd0\xcf\x11\xe0|SQLite|\x1f\x8b|7z\xbc|\x80\x04")


def user_source(path: Path, config: DataConfig) -> Source:
    """The splits that `path` holds."""
    notes: list[str] = []
    whole, on_disk_files = on_disk(path), [path]
    found: Mapping[str, Sequence[File | Pair]] = {"all": [whole]}
    if path.is_dir() or whole.suffix in archives.ARCHIVES:
        tree = archives.folder_files(path) if path.is_dir() else archives.archive_files(whole)
        found = layouts.find_splits(str(path), tree, config)
        used = {file.name: file for items in found.values() for file in layouts.files_of(items)}
        unused = ["/".join(parts) for parts, file in tree.items() if file.name not in used]
        on_disk_files = list(map(Path, used)) if path.is_dir() else [path]
        notes += archives.not_read(unused, "they belong to no split")
    splits: dict[str, Reader] = {
        split: functools.partial(_read, items, split, config, notes)
        for split, items in found.items()
    }
    return Source(splits, on_disk_files, notes)


def _read(
    items: Sequence[File | Pair], split: str, config: DataConfig, notes: list[str]
) -> Iterator[Document | Skipped]:
    def records() -> Iterator[Record | Skipped]:
        for item in items:
            is_one_paper = isinstance(item, Pair) or (len(items) > 1 and item.suffix == ".json")
            count = 0
            try:
                for record in file_records(item, config, notes):
                    count += 1
                    yield record
            except UserError as error:
                # One paper's file is one record, but a file that breaks off may have held many.
                if isinstance(error, TooLargeError) or count or not is_one_paper:
                    raise
                yield malformed(str(error))

    return to_documents(records(), split, config, notes)


def _pair_record(pair: Pair, config: DataConfig, notes: list[str]) -> Record | Skipped:
    where = pair.files[0].name
    if len(pair.files) < 2:
        return Skipped("having no file of its name in the other folder", where)
    article, summary = (document_text(file, config.encoding, notes) for file in pair.files)
    return where, {
        config.id_field or "id": pair.id,
        config.article_field or "article": article,
        config.summary_field or "summary": summary,
    }


def file_records(
    file: File | Pair, config: DataConfig, notes: list[str]
) -> Iterator[Record | Skipped]:
    """The file's records. The contents tell the format, since names such as train.txt do not."""
    if isinstance(file, Pair):
        return iter([_pair_record(file, config, notes)])
    start = first_bytes(file)
    if NOT_TABLES.match(start) or file.suffix in (".xls", ".ods", ".docx"):
        raise UserError(
            f"{file.name} is not JSON, JSON Lines, CSV, TSV, Parquet, Arrow or .xlsx. "
            "Save it as one of them."
        )
    for signature, reader in BY_FIRST_BYTES.items():
        if start.startswith(signature):
            return reader(file, config, notes)
    # Without marks, spaces and the zero bytes of UTF-16, any encoding starts as ASCII does.
    first = start.translate(None, b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")[:2]
    is_json = first in (b'{"', b"[{", b"[]", b"") or "json" in file.suffix
    return (json_records if is_json else csv_records)(file, config, notes)
