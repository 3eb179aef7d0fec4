"""Text-to-text data sets of TensorFlow Datasets, read without TensorFlow."""

import contextlib
import dataclasses
import functools
import importlib
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import tensorflow_datasets as tfds

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Document, Reader, Skipped, Source
from bigbird_jax.data.formats.streams import RECORD_LIMIT, too_large
from bigbird_jax.data.layouts import SPLIT_NAMES
from bigbird_jax.data.records import Record, matching, to_documents
from bigbird_jax.data.user_files import user_source
from bigbird_jax.runtime.errors import UserError, suggest

PAPERS, PAPERS_HOME = "scientific_papers", "https://github.com/armancohan/long-summarization"
TEXT_PACKAGES = ("summarization", "text", "text_simplification", "question_answering", "translate")


def tfds_source(name: str, config: DataConfig) -> Source:
    """The data set NAME[/CONFIG][:VERSION]. What is missing is downloaded and prepared."""
    parts = re.fullmatch(r"(\w+)(?:/([\w.-]+))?(?::(\d+\.\d+\.\d+))?", name)
    if parts is None:
        raise UserError(f"tfds:{name} should look like tfds:scientific_papers/arxiv.")
    root = Path(config.tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    root = root.expanduser()
    if folder := _prepared_folder(root, *parts.groups("")):
        return prepared_source(folder, config)
    if parts[1] == PAPERS:
        # Preparing it would take TensorFlow and both archives. One, read as it is, takes neither.
        return user_source(_papers_archive(root, parts[2] or "arxiv"), config)
    return prepared_source(_prepare(root, parts[1], name), config)


def prepared_source(folder: Path, config: DataConfig) -> Source:
    """The data set in a folder that holds a dataset_info.json."""
    try:
        info = tfds.builder_from_directory(folder).info
    except Exception as error:
        raise UserError(f"{folder} is not a whole TFDS data set: {_reason(error)}") from error
    for kind, key in zip(("article", "summary"), info.supervised_keys or (), strict=False):
        named = getattr(config, f"{kind}_field")
        if not named and len(matching(kind, info.features, config)) != 1 and isinstance(key, str):
            changes: dict[str, Any] = {f"{kind}_field": key}
            config = dataclasses.replace(config, **changes)
    splits: dict[str, Reader] = {}
    files, notes, unused = [], list[str](), set(info.splits)
    for split, names in SPLIT_NAMES.items():
        if theirs := next((name for name in names if name in info.splits), None):
            shards = [folder / name for name in info.splits[theirs].filenames]
            if missing := [shard for shard in shards if not shard.is_file()]:
                raise UserError(f"{missing[0]} is missing. Delete {folder} to prepare it again.")
            lengths = dict(zip(shards, info.splits[theirs].shard_lengths, strict=True))
            splits[split] = functools.partial(_read, info.features, lengths, split, config, notes)
            files += shards
            unused.remove(theirs)
    if unused:
        notes.append(f"Not read, since they are no split of ours: {', '.join(sorted(unused))}.")
    return Source(splits, [folder / "dataset_info.json", *files], notes)


def _prepared_folder(root: Path, dataset: str, variant: str, version: str) -> Path | None:
    # TFDS's own search takes unprepared data for TFRecord, and then needs TensorFlow to say so.
    patterns = [f"{variant}/*"] if variant else ["*", "*/*"]
    folders = [
        path.parent
        for pattern in patterns
        for path in (root / dataset).glob(f"{pattern}/dataset_info.json")
        if re.fullmatch(re.escape(version) or r"\d+\.\d+\.\d+", path.parent.name)
    ]
    if len(variants := sorted({folder.parent.name for folder in folders})) > 1:
        raise UserError(f"Name one of {dataset}'s configs: {', '.join(variants)}.")
    return max(folders, key=lambda f: tuple(map(int, f.name.split("."))), default=None)


def _papers_archive(root: Path, variant: str) -> Path:
    urls = tfds.builder_cls(PAPERS).url_infos
    known = {info.filename.removesuffix("-dataset.zip"): url for url, info in urls.items()}
    if variant not in known:
        raise UserError(f"{PAPERS} has no config {variant!r}. {suggest(variant, known)}")
    url = known[variant]
    archive = root / "downloads" / "manual" / urls[url].filename
    if not archive.exists():
        size = urls[url].size
        print(f"Downloading {archive.name}, {size}, to {archive.parent}.", file=sys.stderr)
        try:
            manager = tfds.download.DownloadManager(download_dir=root / "downloads", url_infos=urls)
            downloaded = Path(manager.download(url))
            archive.parent.mkdir(exist_ok=True)
            downloaded.rename(archive)
        except Exception as error:
            raise UserError(
                f"The download of {archive.name} failed: {_reason(error)}. Its Google Drive link "
                f"often does. Get the archive in a browser from {PAPERS_HOME}, then save it as "
                f"{archive}, or give it or its unpacked folder as data.source."
            ) from error
    return archive


def _prepare(root: Path, dataset: str, name: str) -> Path:
    # Older builders, cnn_dailymail's among them, are known only once their package is imported.
    for package in TEXT_PACKAGES:
        importlib.import_module(f"tensorflow_datasets.{package}")
    # Asked for an unknown name, TFDS would search the network for it.
    if dataset not in (known := tfds.list_builders(with_community_datasets=False)):
        raise UserError(
            f"TFDS has no data set {dataset!r}, and none is prepared in {root}. "
            + suggest(dataset, known, cutoff=0)
        )
    try:
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
        size = tfds.core.utils.Size(sum(x.size for x in (builder.url_infos or {}).values()))
        amount = f"up to {size}" if size else "of a size that TFDS does not state"
        print(f"Downloading {name}, {amount}, and preparing it in {root}.", file=sys.stderr)
        download = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=download)
    except Exception as error:
        cause, problem = _cause(error), f"Could not prepare {name}: {_reason(error)}. Try again."
        if isinstance(cause, ModuleNotFoundError) and cause.name == "tensorflow":
            problem = (
                f"TFDS needs TensorFlow to prepare {name}, once; training does not. Install it: "
                "pip install tensorflow."
            )
        advice = "Or download the data yourself, and give its files as data.source."
        raise UserError(f"{problem} {advice}") from error
    return Path(builder.data_dir)


def _cause(error: BaseException) -> BaseException:
    # TFDS's own `except` clauses import TensorFlow, which buries the error that they were for.
    while isinstance(error, ModuleNotFoundError) and error.__context__:
        error = error.__context__
    return error


def _reason(error: BaseException) -> str:
    error = _cause(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")


def _read(
    features: Any, lengths: dict[Path, int], split: str, config: DataConfig, notes: list[str]
) -> Iterator[Document | Skipped]:
    records = (x for shard, count in lengths.items() for x in _examples(features, shard, count))
    return to_documents(records, split, config, notes)


def _examples(features: Any, shard: Path, expected: int) -> Iterator[Record]:
    if ".array_record" not in shard.name and ".tfrecord" not in shard.name:
        raise UserError(f"{shard} is neither ArrayRecord nor TFRecord. Prepare it as one of them.")
    read = _tf_records if ".tfrecord" in shard.name else _array_records
    number = 0
    try:
        for number, data in enumerate(read(shard), 1):
            example = features.deserialize_example_np(data)
            fields = {
                k: v.tolist() if isinstance(v, np.ndarray | np.generic) else v
                for k, v in example.items()
            }
            yield f"{shard}, record {number}", fields
    except (RuntimeError, struct.error) as error:
        raise UserError(f"{shard}, record {number + 1} is damaged: {_reason(error)}.") from error
    if number != expected:
        raise UserError(f"{shard} holds {number} records, and should hold {expected}.")


def _array_records(shard: Path) -> Iterator[bytes]:
    # Imported late: TFDS installs it only on Linux.
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(str(shard))) as reader:
        yield from (reader.read() for _ in range(reader.num_records()))


def _tf_records(shard: Path) -> Iterator[bytes]:
    """A record is its length in 8 bytes, then its data, each followed by a masked CRC-32C."""
    with shard.open("rb") as file:

        def checked(data: bytes) -> bytes:
            crc = google_crc32c.value(data)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
            if struct.unpack("<I", file.read(4)) != (masked,):
                raise RuntimeError("its checksum is wrong")
            return data

        while header := file.read(8):
            (length,) = struct.unpack("<Q", checked(header))
            if length > 4 * RECORD_LIMIT:
                raise too_large(str(shard))
            yield checked(file.read(length))
