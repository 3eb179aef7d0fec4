"""Articles to summarize, from text, Markdown, PDF and JSON Lines files, or standard input."""

import io
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import markdown_it
import pypdf

from bigbird_jax.config import DataConfig
from bigbird_jax.data.json_records import json_records
from bigbird_jax.data.records import field_name, field_text
from bigbird_jax.data.text_file import PIECE, TextFile, open_bytes
from bigbird_jax.errors import UserError

STANDARD_INPUT = "standard input"
# A scan may still hold a page number or a library's stamp as text.
FEWEST_WORDS_A_PAGE = 5


class Article(NamedTuple):
    """A text, and where it is from."""

    id: str
    where: str
    text: str


def read_articles(name: str, config: DataConfig, notes: list[str]) -> Iterator[Article | UserError]:
    """The articles in a file, or in standard input for "-", and an error for each that is bad."""
    try:
        if name == "-":
            yield from _read(io.BytesIO(sys.stdin.buffer.read()), STANDARD_INPUT, config, notes)
        elif Path(name).is_dir() or not Path(name).exists():
            yield UserError(
                f"{name} is a folder: name its files."
                if Path(name).is_dir()
                else f"There is no file {name}."
            )
        elif Path(name).is_file():
            with open_bytes(Path(name)) as stream:
                yield from _read(stream, name, config, notes)
        else:
            yield from _read(io.BytesIO(Path(name).read_bytes()), name, config, notes)
    except UserError as error:
        yield error


def _read(
    stream: IO[bytes], name: str, config: DataConfig, notes: list[str]
) -> Iterator[Article | UserError]:
    start, kind = stream.read(PIECE), Path(name.lower().removesuffix(".gz")).suffix
    stream.seek(0)
    if start.lstrip().startswith(b"%PDF-") or (kind == ".pdf" and start):
        yield Article(name, name, _pdf_text(stream, name, notes))
        return
    has_mark = start.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    is_wide = has_mark or not any(start[::2]) or not any(start[1::2])
    if not is_wide and re.search(rb"[\0-\x08\x0e-\x19]", start):
        raise UserError(f"{name} is a binary file. Give text, Markdown, PDF or JSON Lines.")
    file = TextFile(stream, name, config.encoding, notes)
    if kind in (".jsonl", ".json", ".ndjson") or re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', start):
        yield from _records(file, config)
        return
    text = "".join(file.lines())
    text = _markdown_text(text) if kind in (".md", ".markdown") else text
    if not re.search(r"\w", text):
        raise UserError(f"{name} is empty: it holds no words.")
    yield Article(name, name, text.strip())


def _records(file: TextFile, config: DataConfig) -> Iterator[Article | UserError]:
    where = ""
    for where, record in json_records(file, config):
        try:
            if not isinstance(record, dict):
                raise UserError(f"{where}: a record must be an object.")
            article, id_ = (field_name(kind, record, config, where) for kind in ("article", "id"))
            if not (text := field_text(record[article], f"{where}: {article}")):
                raise UserError(f"{where}: the article is empty.")
            yield Article(where if record.get(id_) is None else str(record[id_]), where, text)
        except UserError as error:
            yield error
    if not where:
        raise UserError(f"{file.name} is empty: it holds no records.")


def _markdown_text(source: str) -> str:
    """The prose, without front matter, code blocks, images, tables' rules or links' addresses."""
    source = re.sub(r"\A---\n.*?\n(---|\.\.\.)\n", "", source, flags=re.DOTALL)
    spaces = {"softbreak": " ", "hardbreak": " "}
    blocks = markdown_it.MarkdownIt().enable("table").parse(source)
    return "\n".join(
        "".join(
            x.content if x.type in ("text", "code_inline") else spaces.get(x.type, "")
            for x in block.children
        )
        for block in blocks
        if block.children
    )


def _pdf_text(stream: IO[bytes], name: str, notes: list[str]) -> str:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(stream).pages]
    except pypdf.errors.FileNotDecryptedError as error:
        raise UserError(f"{name} is a PDF with a password. Save a copy without one.") from error
    # A damaged PDF can raise nearly anything.
    except Exception as error:
        raise UserError(
            f"{name} cannot be read as a PDF: {error or type(error).__name__}."
        ) from error
    blank = sum(len(page.split()) < FEWEST_WORDS_A_PAGE for page in pages)
    if blank == len(pages):
        raise UserError(f"{name} is a PDF with no text, such as a scan. Run OCR on it first.")
    if blank:
        notes.append(
            f"{name}: {blank} of {len(pages)} pages have next to no text, and may be scans."
        )
    # A line of a PDF ends where the page does, often inside a word.
    text = re.sub(r"(?<=[a-z])-\n(?=[a-z])", "", "\n".join(pages))
    return field_text(" ".join(text.split()), name)
