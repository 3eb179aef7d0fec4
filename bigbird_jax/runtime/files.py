"""Files that a crash, or a second process, cannot leave half written."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def write_text(path: Path, text: str) -> None:
    """Replaces the file in one step."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file in one step."""
    _sweep(path.parent)
    partial = path.with_name(f".{path.name}.{platform.node()}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    """Removes what killed writers left half written. Another host's is left for an hour."""
    for partial in folder.glob(".*.*.partial"):
        writer, _, process = partial.stem.rpartition(".")
        with contextlib.suppress(OSError):
            try:
                if writer.endswith(f".{platform.node()}") and process.isdigit():
                    os.kill(int(process), 0)  # This sends nothing, and asks whether it lives.
                is_left = time.time() - partial.stat().st_mtime > 3600
            except ProcessLookupError:
                is_left = True
            if is_left:
                partial.unlink()


def write_json(path: Path, value: Any) -> None:
    """Strict JSON, which any reader accepts: a NaN is an error."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[int | None]:
    """The descriptor of an exclusive lock, or None if it is taken and `wait` is off.

    The lock lasts until every process that has the descriptor has closed it or died.
    """
    with path.open("ab") as file:
        descriptor: int | None = file.fileno()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            descriptor = None
        except OSError as error:
            # Some clusters' file systems have no locks. docs/scaling.md says what is safe there.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield descriptor


def digest(path: Path) -> str:
    """A fingerprint of the file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def cache_home() -> Path:
    """The user's own folder for whatever can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bigbird_jax"
