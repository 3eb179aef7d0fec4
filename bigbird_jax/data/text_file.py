"""A user's file as text, whatever its compression, encoding and line ends, a piece at a time."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from bigbird_jax.errors import UserError

# The longest arXiv papers have well under a tenth of this.
RECORD_LIMIT = 16_000_000
PIECE = 1 << 16

File = Path | zipfile.Path

# Under "surrogateescape", what a byte that is not UTF-8 becomes, and what proper UTF-8 does.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_UTF8 = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has an accent here and there. Whole words of such bytes are another script.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")
_MEND = "Save it as UTF-8, or name its encoding in data.encoding."


def too_large(where: str) -> UserError:
    """The refusal of a record above the limit."""
    return UserError(
        f"{where}: a record is larger than the limit of {RECORD_LIMIT:,} characters. Look for an "
        "unclosed quote or bracket. If one JSON object wraps all the records, save them as a plain "
        "list or as JSON Lines."
    )


@contextlib.contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    """The file's contents, gunzipped if they are gzip, whatever its name says."""
    try:
        with file.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError) as error:
        raise UserError(f"Cannot read {file}: {error}. Is it whole?") from error


class TextFile:
    """Text with Unix line ends. A file that is not UTF-8, -16 or -32 is read as Windows-1252."""

    def __init__(self, stream: IO[bytes], name: str, encoding: str, notes: list[str]) -> None:
        self.name, self._stream, self._notes = name, stream, notes
        start = stream.read(4)
        stream.seek(0)
        found = json.detect_encoding(start)
        # A byte-order mark is surer than a setting that may be meant for the corpus's other files.
        self._encoding = (encoding or found) if found == "utf-8" else found
        self._guessing = self._encoding == "utf-8" and not encoding
        errors = "surrogateescape" if self._guessing else "strict"
        self._decoder = codecs.getincrementaldecoder(self._encoding)(errors)
        self._line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        self._line, self._has_utf8, self._first_other = 1, False, 0
        self._record_line, self._record_size = 1, 0

    def begin_record(self, line: int) -> None:
        """Restarts the count towards the size limit. Blank lines count too."""
        self._record_line, self._record_size = line, 0

    def read(self, size: int = PIECE) -> str:
        """Some more text, or "" at the end."""
        text, data = "", b"not yet read"
        while data and not text:
            data = self._stream.read(max(PIECE, min(size, RECORD_LIMIT - self._record_size)))
            try:
                text = self._line_ends.decode(self._decoder.decode(data, not data), not data)
            except UnicodeError as error:
                line = self._line + data[: getattr(error, "start", 0)].count(b"\n")
                raise UserError(
                    f"{self.name}, line {line}: not {self._encoding}. {_MEND}"
                ) from error
        if self._guessing and not text.isascii():
            text = self._mend(text)
        self._line += text.count("\n")
        self._record_size += len(text)
        if self._record_size > RECORD_LIMIT + 2 * PIECE:
            raise too_large(f"{self.name}, line {self._record_line}")
        return text

    def lines(self) -> Iterator[str]:
        """Each line, with its line end."""
        start: list[str] = []
        while text := self.read():
            *whole, rest = text.split("\n")
            for line in whole:
                yield "".join([*start, line, "\n"])
                start = []
            start.append(rest)
        if last := "".join(start):
            yield last

    def _mend(self, text: str) -> str:
        self._has_utf8 |= bool(_UTF8.search(text))
        if (other := _NOT_UTF8.search(text)) and not self._first_other:
            self._first_other = self._line + text.count("\n", 0, other.start())
            self._notes.append(
                f"{self.name} is not UTF-8 (line {self._first_other}), and was read as "
                "Windows-1252. If that is wrong, set data.encoding."
            )
        if self._first_other and (self._has_utf8 or _NOT_WESTERN.search(text)):
            raise UserError(
                f"{self.name}, line {self._first_other}: not UTF-8, and the file is not all "
                f"Windows-1252 either. {_MEND}"
            )
        return text.encode("utf-8", "surrogateescape").decode("cp1252") if other else text
