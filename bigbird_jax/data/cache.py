"""Lists on disk that are built once, named after all they depend on, and read a row at a time."""

import contextlib
import functools
import hashlib
import json
import os
import sqlite3
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bigbird_jax.runtime import files

T = TypeVar("T")

# (the list's name, the row)
Rows = Iterable[tuple[str, bytes]]
# The bytes of SQLite's header that it leaves to the user, as `user_version`.
CHECKSUM = slice(60, 64)


def key(depends_on: Any, code: tuple[str, ...] = ("data/**/*.py", "text/*.py")) -> str:
    """A name that changes with these values, and with the package's files that match `code`."""
    return hashlib.sha256(json.dumps([depends_on, _digests(code)]).encode()).hexdigest()[:20]


def entry(folder: Path, kind: str, depends_on: Any, rows: Callable[[], Rows]) -> Path:
    """The file that holds `rows()`, built now unless it is there and undamaged."""
    path = folder / f"{kind}-{key(depends_on)}.sqlite"
    if not _is_whole(path):
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder / f".{kind}.lock", wait=True):
            if not _is_whole(path):
                _build(path, folder / f".{kind}.partial", rows())
    return path


class StoredList(Sequence[T]):
    """One list of an entry. Memory does not grow with its length."""

    def __init__(self, path: Path, name: str, decode: Callable[[bytes], T]) -> None:
        self._database, self._name, self._decode = _connect(path), name, decode
        weakref.finalize(self, self._database.close)
        query = "SELECT coalesce(max(place) + 1, 0) FROM rows WHERE list = ?"
        self._length: int = self._database.execute(query, (name,)).fetchone()[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        place = range(self._length)[index]
        if isinstance(place, range):
            return [self[i] for i in place]
        query = "SELECT data FROM rows WHERE list = ? AND place = ?"
        return self._decode(self._database.execute(query, (self._name, place)).fetchone()[0])


def _build(path: Path, partial: Path, rows: Rows) -> None:
    partial.unlink(missing_ok=True)
    lengths: dict[str, int] = {}
    try:
        with contextlib.closing(sqlite3.connect(partial)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("CREATE TABLE rows (list, place, data, PRIMARY KEY (list, place))")
            for name, data in rows:
                database.execute(
                    "INSERT INTO rows VALUES (?, ?, ?)", (name, lengths.get(name, 0), data)
                )
                lengths[name] = lengths.get(name, 0) + 1
            database.commit()
        with partial.open("r+b") as file:
            file.seek(CHECKSUM.start)
            file.write(_checksum(partial))
        partial.replace(path)
    except sqlite3.OperationalError as error:
        raise OSError(0, str(error), os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _connect(path: Path) -> sqlite3.Connection:
    # An entry never changes, so it needs none of the locks that network file systems get wrong.
    address = f"{path.resolve().as_uri()}?immutable=1&mode=ro"
    return sqlite3.connect(address, uri=True, check_same_thread=False)


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(CHECKSUM.stop)[CHECKSUM] == _checksum(path)
    except FileNotFoundError:
        return False


def _checksum(path: Path) -> bytes:
    """Of all the file's bytes but the checksum's own."""
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(CHECKSUM.stop)[: CHECKSUM.start])
        while piece := file.read(2**16):
            checksum = zlib.crc32(piece, checksum)
    return checksum.to_bytes(4)


@functools.cache
def _digests(patterns: tuple[str, ...]) -> list[str]:
    package = Path(__file__).parents[1]
    return [files.digest(path) for pattern in patterns for path in sorted(package.glob(pattern))]
