"""Articles to summarize, from documents, JSON records, folders of them or standard input."""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Skipped
from bigbird_jax.data.formats import streams
from bigbird_jax.data.formats.archives import ARCHIVES, folder_files, not_read
from bigbird_jax.data.formats.docx import docx_text
from bigbird_jax.data.formats.html import html_text
from bigbird_jax.data.formats.jats import jats_text
from bigbird_jax.data.formats.json import json_records
from bigbird_jax.data.formats.latex import latex_text
from bigbird_jax.data.formats.markdown import markdown_text
from bigbird_jax.data.formats.pdf import pdf_text
from bigbird_jax.data.formats.streams import File
from bigbird_jax.data.records import Record, field_name, field_text, is_missing, title_of
from bigbird_jax.runtime.errors import UserError

STANDARD_INPUT = "standard input"
CONTROL = r"[\x01-\x08\x0e-\x1f]"


def _plain_text(file: File, encoding: str, notes: list[str]) -> str:
    start = streams.first_bytes(file)
    has_byte_order_mark = start.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    is_utf_16_or_32 = has_byte_order_mark or not any(start[::2]) or not any(start[1::2])
    # Text that was taken from a PDF has a few control characters, for its formulas.
    controls = len(re.findall(CONTROL.encode(), start))
    if not is_utf_16_or_32 and (b"\0" in start or controls > 4 + len(start) / 50):
        raise UserError(f"{file.name} is a binary file. {_MEND}")
    return streams.whole_text(file, encoding, notes)


READERS: dict[str, Callable[[File, str, list[str]], str]] = {
    **dict.fromkeys((".txt", ".text"), _plain_text),
    **dict.fromkeys((".md", ".markdown"), markdown_text),
    **dict.fromkeys((".tex", ".latex", ".ltx"), latex_text),
    **dict.fromkeys((".html", ".htm", ".xhtml"), html_text),
    **dict.fromkeys((".xml", ".nxml", ".jats"), jats_text),
    ".docx": docx_text,
    ".pdf": pdf_text,
}
RECORDS = (".jsonl", ".json", ".ndjson")
REFUSED = {
    **dict.fromkeys((".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".arrow"), "a table"),
    **dict.fromkeys(ARCHIVES, "an archive"),
    **dict.fromkeys((".ps", ".eps"), "PostScript"),
    **dict.fromkeys((".mht", ".mhtml", ".eml"), "a MIME message"),
    **dict.fromkeys((".bib", ".bbl", ".ris"), "a bibliography"),
    ".rtf": "RTF",
    ".doc": "Word's old format",
    ".odt": "OpenDocument",
    ".epub": "EPUB",
    ".pptx": "PowerPoint",
    ".ipynb": "a notebook",
}
# A pipe has no suffix, and a download may have the wrong one.
SIGNATURES = {
    ".pdf": rb"%PDF-",
    ".rtf": rb"\{\\rtf",
    ".ps": rb"%!PS",
    ".html": rb"(?i:(<\?xml[^>]*>\s*)?<(!doctype )?html)",
    ".xml": rb"<\?xml|<!DOCTYPE article|<article\s+(xmlns|article-type)",
    ".tex": rb"(%.*\n\s*)*+\\documentclass",
    ".docx": rb"(?s:PK\x03\x04.*word/)",
    ".json": rb'[\s\[]*+\{\s*"',
}
_MEND = "Give text, Markdown, PDF, LaTeX, JATS XML, HTML, .docx or JSON Lines."


class Article(NamedTuple):
    """A text, and where it is from."""

    id: str
    file: str
    """As a command would name it: "-" is standard input."""
    where: str
    """For messages: the file, and a record's line in it."""
    text: str
    title: str = ""


def read_articles(name: str, config: DataConfig, notes: list[str]) -> Iterator[Article | UserError]:
    """The articles in a file, a folder or standard input ("-"), and an error for each bad one."""
    try:
        files = _files(name, notes)
    except OSError as error:
        yield UserError(f"Cannot read {name[:200]}: {error.strerror or error}.")
        return
    except UserError as error:
        yield error
        return
    for file in files:
        try:
            if _format_of(file) in RECORDS:
                yield from _records(file, config, notes)
            else:
                text = document_text(file, config.encoding, notes)
                yield Article(file.name, _argument(file), file.name, text)
        except UserError as error:
            yield error


def document_text(file: File, encoding: str, notes: list[str]) -> str:
    """The prose of one document. A file of no known format is plain text."""
    if (suffix := _format_of(file)) in REFUSED:
        raise UserError(f"{file.name} is {REFUSED[suffix]}, which cannot be summarized. {_MEND}")
    text = re.sub(CONTROL, " ", READERS.get(suffix, _plain_text)(file, encoding, notes))
    if not re.search(r"\w", text):
        raise UserError(f"{file.name} is empty: it holds no words.")
    return text.strip()


def _format_of(file: File) -> str:
    """The usual suffix of the file's format."""
    if file.suffix in REFUSED:
        return file.suffix
    start = streams.first_bytes(file).removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((x for x, pattern in SIGNATURES.items() if re.match(pattern, start)), file.suffix)


def _files(name: str, notes: list[str]) -> list[File]:
    path = Path(name)
    if name == "-":
        return [_piped(STANDARD_INPUT, sys.stdin.buffer)]
    if path.is_file():
        return [streams.on_disk(path)._replace(name=name)]
    if not path.is_dir():
        with path.open("rb") as pipe:
            return [_piped(name, pipe)]
    files, known = folder_files(path).values(), {*READERS, *RECORDS, *REFUSED}
    others = [file.name for file in files if file.suffix not in known]
    notes += not_read(others, "their names show no known format")
    if len(others) == len(files):
        raise UserError(f"The folder {name} holds no documents. {_MEND}")
    return [file for file in files if file.suffix in known]


def _argument(file: File) -> str:
    return "-" if file.name == STANDARD_INPUT else file.name


def _piped(name: str, pipe: IO[bytes]) -> File:
    """A pipe cannot be read twice, as telling its format needs."""
    data = pipe.read(streams.UNPACKED_LIMIT + 1)
    streams.check_size(name, len(data), streams.UNPACKED_LIMIT)
    return streams.in_memory(name, data)


def _records(file: File, config: DataConfig, notes: list[str]) -> Iterator[Article | UserError]:
    record = None
    try:
        for record in json_records(file, config, notes):
            try:
                yield _article(record, file, config)
            except UserError as error:
                yield error
    except UserError as error:
        raise UserError(f"{error} Nothing after that was read.") from error
    if record is None:
        raise UserError(f"{file.name} is empty: it holds no records.")


def _article(item: Record | Skipped, file: File, config: DataConfig) -> Article:
    if isinstance(item, Skipped):
        raise UserError(f"{item.where}.")
    where, record = item
    if not isinstance(record, dict):
        raise UserError(f"{where}: a record must be an object.")
    article, id_ = (field_name(kind, record, config, where) for kind in ("article", "id"))
    if is_missing(text := field_text(record[article], f"{where}: {article}")):
        raise UserError(f"{where}: the article is empty.")
    name = where if record.get(id_) is None else str(record[id_])
    return Article(name, _argument(file), where, text, title_of(record, config, where))
