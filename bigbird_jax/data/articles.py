"""Articles to summarize, from text, Markdown, PDF and JSON Lines files, or standard input."""

import gzip
import io
import logging
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

import markdown_it
import pypdf
from markdown_it.token import Token

from bigbird_jax.config import DataConfig
from bigbird_jax.data.json_records import json_records
from bigbird_jax.data.records import field_name, field_text, title_of
from bigbird_jax.data.text_file import PIECE, TextFile, open_bytes
from bigbird_jax.errors import UserError

STANDARD_INPUT = "standard input"
# A scan may still hold a page number or a library's stamp as text.
WORDS_ON_A_SCAN = 40
CONTROL = r"[\x01-\x08\x0e-\x1f]"
HTML_TAG = re.compile(
    r"</?(a|b|i|p|u|em|br|hr|div|span|img|su[bp]|h[1-6]|[uo]l|li|t[dhr]|table|strong|center|details|"
    r"summary|figure|figcaption)(\s+[\w-]+=[^<>]*)?\s*/?>"
)


class Article(NamedTuple):
    """A text, and where it is from."""

    id: str
    where: str
    text: str
    title: str = ""


def read_articles(name: str, config: DataConfig, notes: list[str]) -> Iterator[Article | UserError]:
    """The articles in a file, or in standard input for "-", and an error for each that is bad."""
    path = Path(name)
    try:
        if name != "-" and path.is_file():
            with open_bytes(path) as stream:
                yield from _read(stream, name, config, notes)
            return
        # A pipe cannot be read twice, as telling its kind needs.
        data = sys.stdin.buffer.read() if name == "-" else path.read_bytes()
        stream = io.BytesIO(data)
        unzipped = gzip.GzipFile(fileobj=stream) if data.startswith(b"\x1f\x8b") else stream
        yield from _read(
            cast(IO[bytes], unzipped), STANDARD_INPUT if name == "-" else name, config, notes
        )
    except (OSError, EOFError, zlib.error) as error:
        yield UserError(f"Cannot read {name[:200]}: {getattr(error, 'strerror', None) or error}.")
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
    # Text that was taken from a PDF has a few control characters, for its formulas.
    controls = len(re.findall(CONTROL.encode(), start))
    if not is_wide and (b"\0" in start or controls > 4 + len(start) / 50):
        raise UserError(f"{name} is a binary file. Give text, Markdown, PDF or JSON Lines.")
    if kind in (".csv", ".tsv"):
        raise UserError(f"{name} is a table. Save its rows as JSON Lines.")
    file = TextFile(stream, name, config.encoding, notes)
    if kind in (".jsonl", ".json", ".ndjson") or re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', start):
        try:
            yield from _records(file, config)
        except UserError as error:
            raise UserError(f"{error} Nothing after that was read.") from error
        return
    text = re.sub(CONTROL, " ", "".join(file.lines()))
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
            name = where if record.get(id_) is None else str(record[id_])
            yield Article(name, where, text, title_of(record, config, where))
        except UserError as error:
            yield error
    if not where:
        raise UserError(f"{file.name} is empty: it holds no records.")


def _markdown_text(source: str) -> str:
    """The prose, without front matter, code blocks, images, HTML tags or links' addresses."""
    source = re.sub(r"\A---\n[\w-]+:.*?\n(---|\.\.\.)\n", "", source, flags=re.DOTALL)
    source = re.sub(r"<!--.*?-->", "", HTML_TAG.sub("", source), flags=re.DOTALL)
    # In a formula, * and _ are no emphasis.
    source = re.sub(
        r"\$[^$\n]+\$", lambda formula: re.sub(r"[*_\\]", r"\\\g<0>", formula[0]), source
    )
    blocks = markdown_it.MarkdownIt("js-default").parse(source)

    def prose(token: Token) -> str:
        is_text = token.type in ("text", "code_inline")
        return token.content if is_text else " " * token.type.endswith("break")

    return "\n".join("".join(map(prose, block.children)) for block in blocks if block.children)


def _pdf_text(stream: IO[bytes], name: str, notes: list[str]) -> str:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        pages = [(x.extract_text(), len(x.images) > 0) for x in pypdf.PdfReader(stream).pages]
    except pypdf.errors.FileNotDecryptedError as error:
        raise UserError(f"{name} is a PDF with a password. Save a copy without one.") from error
    # A damaged PDF can raise nearly anything.
    except Exception as error:
        raise UserError(
            f"{name} cannot be read as a PDF: {error or type(error).__name__}."
        ) from error
    blank = sum(
        len(text.split()) < (WORDS_ON_A_SCAN if has_image else 1) for text, has_image in pages
    )
    if blank == len(pages):
        raise UserError(f"{name} is a PDF with no text, such as a scan. Run OCR on it first.")
    if blank:
        notes.append(
            f"{name}: {blank} of {len(pages)} pages have next to no text, and may be scans."
        )
    # A line of a PDF ends where the page does, often inside a word.
    text = re.sub(r"(?<=[a-z])-\n(?=[a-z])", "", "\n".join(text for text, _ in pages))
    return field_text(" ".join(text.split()), name)
