"""A user's file as bytes or as text, a chunk at a time, and the limits on its size."""

import codecs
import contextlib
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from charset_normalizer import from_bytes
from xopen import xopen

from bigbird_jax.runtime.errors import UserError

# The longest arXiv papers have well under a tenth of this.
RECORD_LIMIT = 16_000_000
# What must be unpacked whole may grow to this many bytes, or to this many times its own size.
UNPACKED_LIMIT, RATIO_LIMIT = 256_000_000, 100
CHUNK_BYTES = 1 << 16
# The name, in messages, of an encoding that was not given and is not UTF-8.
GUESSED = "UTF-8 or Windows-1252"
_MEND = "Save it as UTF-8, or name its encoding in data.encoding or --encoding."


class File(NamedTuple):
    """A file on disk, in an archive or in memory."""

    name: str
    size: int
    """The bytes that it takes there, which may be compressed."""
    open: Callable[[], IO[bytes]]

    @property
    def suffix(self) -> str:
        """Such as ".csv", for both papers.CSV and papers.csv.gz."""
        return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", self.name.lower())).suffix


def on_disk(path: Path) -> File:
    """The file at this path."""

    def unnamed() -> IO[bytes]:
        # xopen would trust the name, but a browser may unpack a download and keep its ".gz".
        stream = io.FileIO(path)
        stream.name = ""
        return io.BufferedReader(stream)

    return File(str(path), path.stat().st_size, unnamed)


def in_memory(name: str, data: bytes) -> File:
    """A file with these contents."""
    return File(name, len(data), lambda: io.BytesIO(data))


class TooLargeError(UserError):
    """Input above a limit on size. Reading does not go on after it."""


def too_large(where: str) -> TooLargeError:
    """The refusal of a record above the limit."""
    return TooLargeError(
        f"{where}: a record is larger than the limit of {RECORD_LIMIT:,} characters. Look for an "
        "unclosed quote or bracket. If one JSON object holds all the records, save them as a plain "
        "list or as JSON Lines."
    )


def check_size(name: str, size: int, limit: int = RECORD_LIMIT) -> None:
    """Refuses a document of more characters than the limit."""
    if size > limit:
        raise TooLargeError(f"{name} is larger than the limit of {limit:,} characters. Split it.")


def check_unpacked_size(file: File, size: int) -> None:
    """Refuses a file that unpacks to far more than any text does."""
    if size > max(UNPACKED_LIMIT, RATIO_LIMIT * file.size):
        raise TooLargeError(
            f"{file.name} unpacks to a size larger than the limit of {RATIO_LIMIT} times its own. "
            "If it is sound, unpack it yourself, or save it as JSON Lines."
        )


@contextlib.contextmanager
def read_as(kind: str, file: File) -> Iterator[None]:
    """Turns a library's failure into one message. A damaged file can raise nearly anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise UserError(f"Cannot read {file.name} as {kind}: {reason}. Is it whole?") from error


@contextlib.contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    """The file's contents, out of any gzip, bzip2, xz or Zstandard."""
    with read_as("a file", file), file.open() as raw, xopen(raw, "rb", threads=0) as stream:
        yield stream


def first_bytes(file: File) -> bytes:
    """The start of the file's contents, which tells its format."""
    with open_bytes(file) as stream:
        return stream.read(CHUNK_BYTES)


def open_seekable(file: File) -> IO[bytes]:
    """The contents for a format that is read out of order: a temporary copy, if they are packed."""
    with read_as("a file", file), contextlib.ExitStack() as stack:
        raw = stack.enter_context(file.open())
        stream = xopen(raw, "rb", threads=0)
        if stream is raw and not isinstance(raw, zipfile.ZipExtFile):
            stack.pop_all()
            return raw
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        while chunk := stream.read(CHUNK_BYTES):
            copy.write(chunk)
            check_unpacked_size(file, copy.tell())
        copy.seek(0)
        return copy


def whole_bytes(file: File) -> bytes:
    """The contents of a file that is one record."""
    with open_bytes(file) as stream:
        data = stream.read(RECORD_LIMIT + 1)
    check_size(file.name, len(data))
    return data


def whole_text(file: File, encoding: str, notes: list[str]) -> str:
    """The text of a file that is one record."""
    with open_text(in_memory(file.name, whole_bytes(file)), encoding, notes) as text:
        return "".join(iter(text.read, ""))


@contextlib.contextmanager
def open_text(file: File, encoding: str, notes: list[str]) -> Iterator["TextReader"]:
    """The file's text. `encoding` is for a file that is not marked as Unicode, and may be empty."""
    marked = json.detect_encoding(first_bytes(file))
    with open_bytes(file) as stream:
        yield TextReader(stream, file.name, encoding if marked == "utf-8" else marked, notes)


class TextReader:
    """Text with Unix line ends, which refuses to go on with a record above the limit.

    With no `encoding`, the first chunk that is not ASCII decides between UTF-8 and Windows-1252.
    """

    def __init__(self, stream: IO[bytes], name: str, encoding: str, notes: list[str]) -> None:
        self.name, self._stream, self._encoding, self._notes = name, stream, encoding, notes
        self._decoder = codecs.getincrementaldecoder(encoding or "UTF-8")()
        self._line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        self._line, self._record_line, self._record_size = 1, 1, 0

    def begin_record(self, line: int) -> None:
        """Restarts the count towards the size limit. Blank lines count too."""
        self._record_line, self._record_size = line, 0

    def read(self, size: int = 0) -> str:
        """Some more text, or "" at the end."""
        text, data = "", b"not yet read"
        while data and not text:
            data = self._stream.read(max(CHUNK_BYTES, min(size, RECORD_LIMIT - self._record_size)))
            try:
                text = self._line_ends.decode(self._decode(data), final=not data)
            except UnicodeError as error:
                line = self._line + data[: getattr(error, "start", 0)].count(b"\n")
                message = f"{self.name}, line {line}: not {self._encoding}. {_MEND}"
                raise UserError(message) from error
        self._line += text.count("\n")
        self._record_size += len(text)
        if self._record_size > RECORD_LIMIT + 2 * CHUNK_BYTES:
            raise too_large(f"{self.name}, line {self._record_line}")
        return text

    def lines(self) -> Iterator[str]:
        """Each line, with its line end."""
        unfinished: list[str] = []
        while text := self.read():
            *whole, rest = text.split("\n")
            for line in whole:
                yield "".join([*unfinished, line, "\n"])
                unfinished = []
            unfinished.append(rest)
        if last := "".join(unfinished):
            yield last

    def _decode(self, data: bytes) -> str:
        if not self._encoding and not data.isascii():
            # The chunk may end inside its only character of several bytes.
            data += self._stream.read(3)
            self._encoding = "UTF-8"
            # Left to rank the two, the library takes some short UTF-8 texts for Windows-1252.
            if not _is_not_western(data) and from_bytes(data, cp_isolation=["cp1252"], threshold=1):
                self._encoding, self._decoder = GUESSED, codecs.getincrementaldecoder("cp1252")()
                self._notes.append(
                    f"{self.name} is not UTF-8, and was read as Windows-1252. If that is wrong, "
                    "set data.encoding or --encoding."
                )
        elif self._encoding == GUESSED and _is_not_western(data):
            raise UserError(f"{self.name} is neither UTF-8 nor all Windows-1252. {_MEND}")
        return self._decoder.decode(data, not data)


def _is_not_western(data: bytes) -> bool:
    """Whether it holds UTF-8, or a word that Windows-1252 would spell in accented letters alone."""
    return not data.decode(errors="ignore").isascii() or bool(re.search(rb"[\xc0-\xff]{5}", data))
