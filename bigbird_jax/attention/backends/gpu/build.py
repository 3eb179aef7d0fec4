"""Compiles the two libraries that run on the host: the launcher, and the emulator.

It imports only the standard library, since setup.py loads it before anything is installed.
"""

import hashlib
import platform
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
LAUNCHER = SOURCES / "launcher.cc"
EMULATOR = SOURCES / "emulator" / "emulator.cc"
FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")


def library_name(source: Path, macros: Sequence[str] = ()) -> str:
    """The name holds a digest of the sources, so a library from before an edit is never loaded."""
    # The launcher knows nothing of the kernels, so tuning them needs no C++ compiler.
    read = [source] if source == LAUNCHER else sorted(SOURCES.rglob("*.*"))
    digest = hashlib.sha256(repr((FLAGS, *macros)).encode())
    for path in read:
        digest.update(path.read_bytes())
    return f"{source.stem}-{digest.hexdigest()[:12]}-{platform.machine()}.so"


def build(
    source: Path, folder: Path, compile_all: Callable, xla_headers: Path, macros: Sequence[str] = ()
) -> Path:
    """The library in `folder`, which appears whole or not at all.

    `compile_all` and `xla_headers` come from native/build.py.
    """
    path = folder / library_name(source, macros)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            new = Path(temporary, path.name)
            compile_all([[*FLAGS, *macros, "-isystem", xla_headers, source, "-ldl", "-o", new]])
            new.replace(path)
    return path
