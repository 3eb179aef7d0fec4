"""A folder of train, validation and test files in JSON Lines, gzipped or not."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bigbird_jax.data.corpus import Corpus, Document
from bigbird_jax.errors import UserError

STEMS = {"train": ("train",), "validation": ("validation", "val", "dev"), "test": ("test",)}
FIELDS = {"article": ("article", "document", "text"), "summary": ("abstract", "summary")}


def read_folder(folder: Path) -> Corpus:
    """The splits that the folder has files for."""
    splits, notes = {}, []
    for split, stems in STEMS.items():
        names = [stem + suffix for stem in stems for suffix in (".jsonl", ".jsonl.gz")]
        paths = [folder / name for name in names if (folder / name).is_file()]
        if len(paths) > 1:
            raise UserError(f"Both {paths[0]} and {paths[1]} could be the {split} split. Keep one.")
        for path in paths:
            documents = [_document(path, split, *numbered) for numbered in _records(path)]
            splits[split] = [d for d in documents if d.article.strip() and d.summary.strip()]
            if skipped := len(documents) - len(splits[split]):
                notes.append(f"{path}: skipped {skipped} with an empty article or summary.")
    if not splits:
        raise UserError(
            f"data.source: {folder} has no train.jsonl, validation.jsonl or test.jsonl (or .gz)."
        )
    return Corpus(splits, notes)


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    number = 0
    try:
        with path.open("rb") as raw:
            file = (
                io.BufferedReader(gzip.GzipFile(fileobj=raw))
                if raw.peek(2)[:2] == b"\x1f\x8b"
                else raw
            )
            # The first bytes tell UTF-8 from UTF-16, and whether there is a byte-order mark.
            for number, line in enumerate(_lines(file, json.detect_encoding(file.peek(4)[:4])), 1):
                if line.strip():
                    yield number, json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {number}: not JSON ({error.msg}). Each line must hold one whole object."
        ) from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def _lines(file: Any, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(file, encoding) as text:
        yield from text


def _document(path: Path, split: str, number: int, record: Any) -> Document:
    where = f"{path}, line {number}"
    if not isinstance(record, dict):
        raise UserError(f"{where}: each line must hold an object, not a {type(record).__name__}.")

    def text(kind: str) -> str:
        name = next((name for name in FIELDS[kind] if name in record), None)
        if name is None:
            raise UserError(
                f"{where} has no {kind}: no field is named {' or '.join(FIELDS[kind])}. "
                f"Its fields are {list(record)}."
            )
        value = "" if record[name] is None else record[name]
        if isinstance(value, list) and all(isinstance(line, str) for line in value):
            value = "\n".join(value)
        if not isinstance(value, str):
            raise UserError(f"{where}: {name} must be text, or a list of texts.")
        return _encodable(value)

    id_ = f"{split}-{number}" if record.get("id") is None else _encodable(str(record["id"]))
    return Document(id_, text("article"), text("summary"))


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer or file accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
