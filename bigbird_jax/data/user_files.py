"""A user's corpus: one file, or a folder or zip archive of splits."""

import functools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from bigbird_jax.config import DataConfig
from bigbird_jax.data.csv_records import csv_records
from bigbird_jax.data.documents import Document, Reader, Skipped, Source
from bigbird_jax.data.json_records import json_records
from bigbird_jax.data.parquet_records import parquet_records
from bigbird_jax.data.records import Record, to_documents
from bigbird_jax.data.text_file import PIECE, File, TextFile, open_bytes
from bigbird_jax.errors import UserError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|tab|txt|parquet|pq)(\.gz)?$", re.IGNORECASE)


def user_source(path: Path, config: DataConfig) -> Source:
    """The splits that `path` holds."""
    notes: list[str] = []
    found: dict[str, list[File]] = {"all": [path]}
    on_disk = [path]
    if path.is_dir():
        found = _find_splits(path, notes)
        on_disk = [file for files in found.values() for file in files if isinstance(file, Path)]
    elif path.suffix.lower() == ".zip":
        try:
            found = _find_splits(zipfile.Path(path), notes)
        except zipfile.BadZipFile as error:
            raise UserError(f"{path} is not a whole zip archive. Download it again.") from error
    splits: dict[str, Reader] = {
        split: functools.partial(_read, files, split, config, notes)
        for split, files in found.items()
    }
    return Source(splits, on_disk, notes)


def _read(
    files: list[File], split: str, config: DataConfig, notes: list[str]
) -> Iterator[Document | Skipped]:
    records = (record for file in files for record in _records(file, config, notes))
    return to_documents(records, split, config)


def _records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Record | Skipped]:
    """The contents tell the format, since names such as train.txt do not."""
    with open_bytes(file) as stream:
        start = stream.read(PIECE)
        stream.seek(0)
        if start.startswith(b"PAR1") or ".parquet" in file.name.lower():
            yield from parquet_records(stream, str(file), config)
            return
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"BZh9", b"\xfd7zXZ")):
            raise UserError(
                f"{file} is not JSON, JSON Lines, CSV, TSV or Parquet, plain or gzipped."
            )
        text = TextFile(stream, str(file), config.encoding, notes)
        # Without marks, spaces and the zero bytes of UTF-16, any encoding starts as ASCII does.
        first = start.translate(None, b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")[:2]
        if first in (b'{"', b"[{", b"[]", b"") or re.search(
            r"json", file.suffix + Path(file.stem).suffix, re.I
        ):
            yield from json_records(text, config)
        else:
            yield from csv_records(text, config, notes)


def _find_splits(folder: File, notes: list[str]) -> dict[str, list[File]]:
    # An archive, or a download from a hub, has its splits one folder down.
    places = [folder]
    if not _splits_in(folder):
        places = [entry for entry in _entries(folder) if entry.is_dir() and _splits_in(entry)]
    if len(places) != 1:
        problem = f"holds several corpora: {', '.join(place.name for place in places)}. Name one"
        if not places:
            problem = "has no train, validation or test file, such as train.jsonl. Or name one file"
        raise UserError(f"{folder} {problem}.")
    splits = _splits_in(places[0])
    for split, files in splits.items():
        shards = {re.sub(r"[-_.]?[0-9a-f]{12,}|\d+", "", file.name): file for file in files}
        if len(shards) > 1:
            first, second, *_ = shards.values()
            raise UserError(f"Both {first} and {second} could be the {split} split. Keep one.")
    used = {str(file) for files in splits.values() for file in files}
    if unused := [name for name, file in _walk(folder, "") if str(file) not in used]:
        more = f" and {len(unused) - 8:,} more" if len(unused) > 8 else ""
        notes.append(f"Not read, as no file of a split: {', '.join(unused[:8])}{more}.")
    return splits


def _walk(folder: File, prefix: str) -> Iterator[tuple[str, File]]:
    for entry in _entries(folder):
        if entry.is_dir() and prefix.count("/") < 2:
            yield from _walk(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


def _splits_in(folder: File) -> dict[str, list[File]]:
    splits: dict[str, list[File]] = {split: [] for split in SPLIT_NAMES}
    for entry in _entries(folder):
        for split, names in SPLIT_NAMES.items():
            if entry.is_dir() and entry.name.lower() in names:
                splits[split] += _data_files(entry)
    for file in _data_files(folder):
        parts = set(re.findall("[a-z]+", file.name.lower()))
        named = [split for split, names in SPLIT_NAMES.items() if parts.intersection(names)]
        if len(named) == 1:
            splits[named[0]].append(file)
    return {split: files for split, files in splits.items() if files}


def _data_files(folder: File) -> list[File]:
    return [
        entry for entry in _entries(folder) if not entry.is_dir() and _DATA_FILE.search(entry.name)
    ]


def _entries(folder: File) -> list[File]:
    entries: list[File] = [e for e in folder.iterdir() if not e.name.startswith((".", "__", "~$"))]
    return sorted(entries, key=lambda entry: entry.name)
